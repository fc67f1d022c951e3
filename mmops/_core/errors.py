"""What the dispatcher raises and warns."""


class NoKernelError(NotImplementedError):
    """No backend may serve a call. The message lists each backend and its reason."""


class KernelResultError(RuntimeError):
    """A kernel returned something other than what its op defines."""


class FallbackWarning(UserWarning):
    """A call ran on the slow `reference` backend because no tuned kernel could serve it."""


class KernelUnavailable(RuntimeError):
    """Raised by a kernel that finds, before it has changed anything, that it can't run on this device.

    It is not asked again for that device, and the call goes to the next backend under the fallback policy.
    """
