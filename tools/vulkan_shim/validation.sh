# Source this to put Vulkan's validation layers under every process. A finding is printed, and ends its process.
# The layers have to be installed, or VK_ADD_LAYER_PATH has to name the folder with their manifest.
# Vulkan's loader goes on without a layer that it cannot load, so a test in test_vulkan_cards.py provokes a finding.
export VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
export VK_KHRONOS_VALIDATION_DEBUG_ACTION=VK_DBG_LAYER_ACTION_LOG_MSG,VK_DBG_LAYER_ACTION_BREAK
export VK_KHRONOS_VALIDATION_REPORT_FLAGS=error
