#!/usr/bin/env bash
# Runs a sample of the tests, or those that follow, on another system's Python and IREE:
#   tests/other_system.sh aarch64|windows FOLDER [PYTEST ARGUMENT...]
# It needs dotfuse's own environment, micromamba, and Debian's qemu-user or wine.
# The folder keeps what is downloaded.
set -euo pipefail
system=${1:?give aarch64 or windows} folder=$(realpath -m "${2:?give a folder}")/$1
shift 2
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- -v \
    tests/runtime/test_devices.py::test_the_cpu_has_its_features_where_linux_does_not_list_them \
    tests/runtime/test_files.py::test_a_large_file_in_use_is_cached_replaced_and_deleted \
    tests/kernels/test_cpu.py::test_{blocks_with_ragged_edges,thin_products_and_decoding} \
    tests/kernels/test_cpu.py::test_{byte_products_do_not_saturate,winograd,extremes_keep_nan} \
    'tests/kernels/test_attention.py::test_attention[cpu-f16]'

# Takes Python's version, conda's name for the platform, pip's names, and more conda packages.
prepare() {
    [ -d "$folder/packages" ] || {
        CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --prefix "$folder/python" \
            --channel conda-forge --platform "$2" "python=$1" "${@:4}"
        # shellcheck disable=SC2046,SC2086
        pip install --quiet --no-compile --target "$folder/packages" --only-binary :all: \
            --python-version "$1" $(printf -- '--platform %s ' $3) . pytest psutil colorama
    }
    # A copy, since Windows would not follow the package's symbolic links.
    rm -rf "$folder/packages/dotfuse" "$folder/tree"
    mkdir "$folder/tree"
    cp -rLp dotfuse tests pyproject.toml "$folder/tree"
    cd "$folder/tree"
}

case $system in
aarch64)
    # The kernel cannot start an AArch64 program, so the host's iree-compile compiles for it.
    tools=$(python -c 'import iree.compiler._mlir_libs as libs; print(libs.__path__[0])')
    prepare "$(python -c 'import sysconfig; print(sysconfig.get_python_version())')" linux-aarch64 \
        "$(echo manylinux{_2_28,_2_27,_2_26,2014}_aarch64)" sysroot_linux-aarch64=2.28
    # Python's own compiler is many times quicker outside the emulator.
    python -m compileall -q -x /tests/ "$folder"/packages/{iree,numpy,_pytest}
    IREE_TOOL_PATH=$tools PYTHONPATH=$folder/packages qemu-aarch64 -cpu "${QEMU_CPU:-neoverse-n1}" \
        -L "$folder/python/aarch64-conda-linux-gnu/sysroot" \
        "$folder/python/bin/python" -m pytest "$@"
    ;;
windows)
    prepare 3.12 win-64 win_amd64
    # numpy calls functions that Wine's own C library lacks, and Python crashes in Wine's WMI.
    WINEDLLOVERRIDES='ucrtbase,msvcp140=n,b;mscoree,mshtml,wbemprox=' \
        WINEPREFIX=$folder/wine WINEDEBUG=-all \
        WINEPATH="Z:$folder/python;Z:$folder/python/Library/bin" PYTHONPATH=Z:$folder/packages \
        wine "$folder/python/python.exe" -m pytest "$@" < /dev/null 2>&1 | cat
    ;;
*) echo "unknown system $system; give aarch64 or windows" >&2; exit 2 ;;
esac
