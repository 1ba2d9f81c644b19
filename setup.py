"""Builds the image kernel. All else is in pyproject.toml."""

import os
from glob import glob

from setuptools import Extension, setup

KERNEL = "dataloader/transforms/kernel"
# Where the kernel is promised, as in wheels and the container image, a failed build must be seen.
required = os.environ.get("DATALOADER_REQUIRE_KERNEL") == "1"

kernel = Extension(
    "dataloader.transforms._kernel",
    sorted(glob(f"{KERNEL}/*.c")),
    depends=sorted(glob(f"{KERNEL}/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # Fused multiply-adds round differently, so they would change a resize on some CPUs.
    extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-g0"],
    py_limited_api=True,
    optional=not required,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
