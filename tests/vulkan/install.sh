#!/usr/bin/env bash
# Puts what test_drivers.py needs in a folder, which DOTFUSE_DRIVERS then names. It installs nothing.
# Mesa comes from Debian 13's backports with all its libraries, so that it runs on an older Debian.
set -euo pipefail
mkdir -p "${1:?give a folder}"/{lists/partial,archives/partial}
cd "$1"

micromamba create --yes --quiet --prefix "$PWD/layer" --channel conda-forge vulkan-validation-layers

mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -v security | sed -n 1p)
for suite in trixie trixie-backports; do echo "deb $mirror $suite main"; done > sources.list
touch status
options=(
    -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=-
    -o Dir::State::Lists="$PWD/lists" -o Dir::State::Status="$PWD/status" -o Dir::Cache="$PWD"
    -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none
)
apt-get "${options[@]}" update
apt-get "${options[@]}" install --yes --download-only --no-install-recommends \
    --target-release trixie-backports mesa-vulkan-drivers mesa-drm-shim
for package in archives/*.deb; do dpkg --extract "$package" mesa; done
