"""What the dispatcher raises and warns."""


class NoKernelError(NotImplementedError):
    """No backend may serve a call. The message lists each backend and its reason."""


class KernelResultError(RuntimeError):
    """A kernel returned something other than what its op defines."""


class FallbackWarning(UserWarning):
    """A call ran on the slow `reference` backend because no tuned kernel could serve it."""
