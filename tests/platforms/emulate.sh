#!/bin/bash
# Check that hatvee gives this machine's answers on Arm, under QEMU, and on Windows, under Wine.
#
#     tests/platforms/emulate.sh [arm] [windows]
#
# It needs Debian or Ubuntu on x86-64, micromamba, and a PYTHON that can import hatvee. What else it needs it
# installs: the emulators with apt-get, and a Python for each platform in build/platforms.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
work=$PWD/build/platforms
mkdir -p "$work"

install_system_packages() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    local as_root=
    [ "$(id -u)" = 0 ] || as_root=sudo
    $as_root apt-get update --quiet
    $as_root apt-get install --yes --quiet --no-install-recommends "$@"
}

# Arguments: the folder, conda's name for the platform, and pip's options.
install_python() {
    local folder=$work/$1 platform=$2
    shift 2
    [ -e "$folder/installed" ] && [ "$folder/installed" -nt pyproject.toml ] && return
    rm -rf "$folder"
    micromamba create --yes --quiet --prefix "$folder" --platform "$platform" --channel conda-forge python=3.12
    "$python" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        >"$folder/requirements.txt"
    "$python" -m pip install --quiet --no-compile --target "$folder/packages" --python-version 3.12 --only-binary=:all: \
        --requirement "$folder/requirements.txt" "$@"
    touch "$folder/installed"
}

arm() {
    install_system_packages qemu-user-static libc6-arm64-cross libstdc++6-arm64-cross
    install_python arm linux-aarch64 \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64
    env -u OPENBLAS_CORETYPE PYTHONPATH="$work/arm/packages:$PWD/src" \
        qemu-aarch64-static -cpu cortex-a76 -L /usr/aarch64-linux-gnu \
        "$work/arm/bin/python3.12" tests/platforms/answers.py compare build/platforms
}

windows() {
    install_system_packages wine wine64
    install_python windows win-64 --platform win_amd64 colorama
    rm -f "$work/windows/DLLs/_wmi.pyd"  # Wine lacks what it calls, and Python does without it
    local root=Z:${PWD//\//\\}
    local home=$root\\build\\platforms\\windows
    export WINEPREFIX=$work/wine WINEDEBUG=-all
    wine winecfg -v win10
    # Python under Wine starts only if its streams are not a terminal or a plain file.
    WINEDLLOVERRIDES="ucrtbase=n,b" WINEPATH="$home;$home\\Library\\bin" PYTHONPATH="$home\\packages;$root\\src" \
        wine "$work/windows/python.exe" tests/platforms/answers.py compare build/platforms </dev/null 2>&1 | cat
}

# The graphs: two public ones if HATVEE_DATA names their folder, and else two simulated ones.
rm -f "$work"/*.g2o
if [ -n "${HATVEE_DATA:-}" ]; then
    cp "$HATVEE_DATA"/pose_graphs/{intel,sphere2500}.g2o "$work"
else
    "$python" examples/make_graph.py "$work/planar.g2o" --poses 1000 --dimension 2
    "$python" examples/make_graph.py "$work/spatial.g2o" --poses 1000 --dimension 3
fi
"$python" tests/platforms/answers.py record build/platforms

[ $# = 0 ] && set -- arm windows
for platform in "$@"; do
    case $platform in
        arm | windows) "$platform" ;;
        *) echo "The platform is '$platform'; it must be arm or windows." >&2 && exit 2 ;;
    esac
done
