#!/usr/bin/env bash
# Run the cpu backend's conformance suite in float32 on Linux aarch64, emulated by QEMU.
#
#     scripts/check_on_arm.sh [OP ...]
#
# It needs Debian on x86-64, and no root: packages are unpacked into ARM_FOLDER, not installed.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
folder=${ARM_FOLDER:-$project/.venvs/aarch64}

unpack_debian() {
  mkdir -p "$folder"/apt/{lists,archives}/partial "$folder/root"
  cd "$folder/apt" && touch status
  local apt=(apt-get --quiet=2 -o Dir::State="$PWD" -o Dir::State::status="$PWD/status" -o Dir::Cache="$PWD"
             -o APT::Architectures::=amd64 -o APT::Architectures::=arm64)
  "${apt[@]}" update
  "${apt[@]}" download qemu-user-static
  "${apt[@]}" install --download-only --no-install-recommends python3:arm64 libstdc++6:arm64
  for package in qemu-user-static_*.deb archives/*_{arm64,all}.deb; do dpkg --extract "$package" "$folder/root"; done
}

emulated_python() {
  PYTHONPATH=$project:$folder/wheels "$folder/root/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 \
    -L "$folder/root" "$folder/root/usr/bin/python3" "$@"
}

unpack_wheels() {
  local version
  version=$(emulated_python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  local pip=(python3 -m pip install --quiet --only-binary=:all: --target "$folder/wheels"
             --python-version "$version" --platform=manylinux{2014,_2_27,_2_28}_aarch64)
  # pip would pick torch's dependencies for this machine, and so CUDA's libraries.
  "${pip[@]}" --no-deps torch==2.9.1 mmengine
  "${pip[@]}" numba rich filelock fsspec jinja2 networkx sympy typing-extensions addict pyyaml termcolor yapf
}

if [ ! -e "$folder/ready" ]; then
  (unpack_debian)
  unpack_wheels
  touch "$folder/ready"
fi
emulated_python -c 'import platform; print(platform.machine(), "Python", platform.python_version())'
emulated_python -m mmops check cpu "$@" --dtype float32 --verbose
