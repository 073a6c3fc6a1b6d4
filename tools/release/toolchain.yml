# The compilers of the released wheels. They decide where a wheel runs, whatever the build machine has installed.
channels:
  - conda-forge
dependencies:
  - cuda-nvcc-impl=13.0.88  # 12.8 would serve older drivers too, but serialises attention's matrix instructions
  - sysroot_linux-64=2.28  # the glibc of torch's own wheels
  - gxx_impl_linux-64=12.4
  - auditwheel
  - patchelf
  - pip
  - python=3.11
  - python-build
  - rsync
