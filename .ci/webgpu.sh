# shellcheck shell=bash
# Source this from the repository's root. It gives the WebGPU provider a device, Mesa's software Vulkan,
# so that tests/backend can run the device path. Needs micromamba, and the `webgpu` extra.
vulkan="$PWD/.venv-vulkan"
driver="$vulkan/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
if [ ! -f "$driver" ]; then
    micromamba create --yes --quiet --prefix "$vulkan" --channel conda-forge mesa-lavapipe libvulkan-loader
fi
# The loader alone goes on the path: the prefix's C++ and crypto libraries would replace every program's.
mkdir -p "$vulkan/loader"
ln -sf "$vulkan/lib/libvulkan.so.1" "$vulkan/loader/"
export LD_LIBRARY_PATH="$vulkan/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export VK_DRIVER_FILES="$driver"
export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1
export SPECDEC_TEST_PROVIDERS=webgpu # its tests now fail where they would skip
