"""Calls on Vulkan: a command buffer that is recorded once, on a device of our own."""
