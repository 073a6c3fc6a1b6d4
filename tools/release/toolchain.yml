# The compilers of the released wheels. They decide where a wheel runs, whatever the build machine has installed.
channels:
  - conda-forge
dependencies:
  - cuda-nvcc-impl=12.8.93  # its runtime is linked in, and CUDA 13's would refuse a driver for CUDA 12
  - sysroot_linux-64=2.28  # the glibc of torch's own wheels
  - gxx_impl_linux-64=12.4
  - auditwheel
  - patchelf
  - pip
  - python=3.11
  - python-build
  - rsync
