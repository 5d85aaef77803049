"""What the makers' headers call each structure and constant that the runtime declares.

A structure is its C type, then `field=member` for each field that does not start with `_`, or the
name alone where both are the same. A constant is its value with C expressions in place of numbers,
or OURS if no header defines it.
"""

from dataclasses import dataclass, field

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.runtime.found import Kind

OURS = object()


class C(str):
    """An integer expression in C."""


@dataclass
class Api:
    headers: str
    recent_enough: str
    """A condition for the preprocessor."""
    constants: dict
    structures: dict = field(default_factory=dict)


def _each(prefix, **names):
    return {ours: C(prefix + theirs) for ours, theirs in names.items()}


def _keys(prefix, suffix="", **values):
    return {C(prefix + name + suffix): value for name, value in values.items()}


_COMPUTE = C("VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT")
_TRANSFER = C("VK_PIPELINE_STAGE_TRANSFER_BIT")
_HOST = C("VK_PIPELINE_STAGE_HOST_BIT")
_ERRORS = "OUT_OF_HOST_MEMORY OUT_OF_DEVICE_MEMORY INITIALIZATION_FAILED DEVICE_LOST"

VULKAN = Api(
    "vulkan/vulkan_core.h",
    "defined(VK_KHR_shader_bfloat16)",
    {
        "VERSION_1_3": C("VK_API_VERSION_1_3"),
        "STORAGE_BUFFER": C("VK_DESCRIPTOR_TYPE_STORAGE_BUFFER"),
        "COMPUTE_SHADER": C("VK_SHADER_STAGE_COMPUTE_BIT"),
        "_RESULTS": {
            C(f"VK_ERROR_{name}"): name
            for name in (*_ERRORS.split(), "INCOMPATIBLE_DRIVER", "UNKNOWN")
        },
        "_OUT_OF_MEMORY": [C("VK_ERROR_OUT_OF_HOST_MEMORY"), C("VK_ERROR_OUT_OF_DEVICE_MEMORY")],
        "_TIMELINE": C("VK_SEMAPHORE_TYPE_TIMELINE"),
        "_GRAPHICS_QUEUE": C("VK_QUEUE_GRAPHICS_BIT"),
        "_COMPUTE_QUEUE": C("VK_QUEUE_COMPUTE_BIT"),
        "_STORAGE_AND_TRANSFERS": C(
            "VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT"
            " | VK_BUFFER_USAGE_TRANSFER_DST_BIT"
        ),
        **{
            name: C(f"VK_MEMORY_PROPERTY{name}_BIT")
            for name in ("_DEVICE_LOCAL", "_HOST_VISIBLE", "_HOST_COHERENT", "_HOST_CACHED")
        },
        "_RESETTABLE": C("VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT"),
        "_NO_CHECKS": C("VK_PIPELINE_ROBUSTNESS_BUFFER_BEHAVIOR_DISABLED_EXT"),
        "_KINDS": _keys(
            "VK_PHYSICAL_DEVICE_TYPE_", DISCRETE_GPU=Kind.DISCRETE_GPU, CPU=Kind.SOFTWARE
        ),
        "_SUBGROUP_OPERATIONS": _keys(
            "VK_SUBGROUP_FEATURE_",
            "_BIT",
            ARITHMETIC="subgroup_arithmetic",
            SHUFFLE="subgroup_shuffle",
        ),
        "_SUBGROUP_SCOPE": C("VK_SCOPE_SUBGROUP_KHR"),
        "_COMPONENT_TYPES": _keys(
            "VK_COMPONENT_TYPE_",
            "_KHR",
            FLOAT16=DType.F16,
            FLOAT32=DType.F32,
            SINT8=DType.I8,
            SINT32=DType.I32,
            UINT8=DType.U8,
            UINT32=DType.U32,
            BFLOAT16=DType.BF16,
        ),
        "COMPUTE": _COMPUTE,
        "TRANSFER": _TRANSFER,
        "HOST": _HOST,
        "_READS": {
            _COMPUTE: C("VK_ACCESS_SHADER_READ_BIT"),
            _TRANSFER: C("VK_ACCESS_TRANSFER_READ_BIT"),
            _HOST: C("VK_ACCESS_HOST_READ_BIT"),
        },
        "_WRITES": {
            _COMPUTE: C("VK_ACCESS_SHADER_WRITE_BIT"),
            _TRANSFER: C("VK_ACCESS_TRANSFER_WRITE_BIT"),
        },
        "_ONE_TIME": {"flags": C("VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT")},
        "_SIMULTANEOUS_USE": {"flags": C("VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT")},
        "_COMPUTE_PIPELINE": C("VK_PIPELINE_BIND_POINT_COMPUTE"),
        "_LIST_PORTABILITY": C("VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR"),
        "_USUAL_COMPUTE_UNITS": OURS,
        "_DATA_CENTRE_WARPS": OURS,
        "WIDEST_EMULATED_SUBGROUP": OURS,
        "_HANDLE_BYTES": C("sizeof(VkDescriptorSet)"),
        **dict.fromkeys(("WORD", "SLAB_BYTES", "LARGEST_SHARED", "_LARGEST_SHARED_FOR_GOOD"), OURS),
    },
    {
        "Application": "VkApplicationInfo name=pApplicationName api_version=apiVersion",
        "InstanceInfo": """VkInstanceCreateInfo flags application=pApplicationInfo
            extensions_count=enabledExtensionCount extensions=ppEnabledExtensionNames""",
        "Extension": "VkExtensionProperties name=extensionName",
        "Properties": """VkPhysicalDeviceProperties2 api_version=properties.apiVersion
            kind=properties.deviceType name=properties.deviceName
            largest_binding=properties.limits.maxStorageBufferRange
            binding_alignment=properties.limits.minStorageBufferOffsetAlignment
            workgroup_memory=properties.limits.maxComputeSharedMemorySize
            workgroup_counts=properties.limits.maxComputeWorkGroupCount
            workgroup_threads=properties.limits.maxComputeWorkGroupInvocations""",
        "Subgroup": """VkPhysicalDeviceSubgroupProperties size=subgroupSize
            operations=supportedOperations""",
        "FloatControls": """VkPhysicalDeviceFloatControlsProperties
            preserves=shaderSignedZeroInfNanPreserveFloat16
            rounds_f16=shaderRoundingModeRTEFloat16""",
        "DriverProperties": "VkPhysicalDeviceDriverProperties name=driverName details=driverInfo",
        "Allocations": "VkPhysicalDeviceMaintenance3Properties largest=maxMemoryAllocationSize",
        "SubgroupSizes": """VkPhysicalDeviceSubgroupSizeControlProperties least=minSubgroupSize
            most=maxSubgroupSize stages=requiredSubgroupSizeStages""",
        "QuickDots": """VkPhysicalDeviceShaderIntegerDotProductProperties
            packed=integerDotProduct4x8BitPackedSignedAccelerated""",
        "NvidiaCores": "VkPhysicalDeviceShaderSMBuiltinsPropertiesNV count=shaderSMCount "
        "warps=shaderWarpsPerSM",
        "AmdCores": "VkPhysicalDeviceShaderCoreProperties2AMD count=activeComputeUnitCount",
        "Matrix": """VkCooperativeMatrixPropertiesKHR m=MSize n=NSize k=KSize a=AType b=BType
            c=CType result=ResultType saturating=saturatingAccumulation scope""",
        "QueueFamily": "VkQueueFamilyProperties flags=queueFlags",
        "MemoryProperties": """VkPhysicalDeviceMemoryProperties count=memoryTypeCount
            flags_and_heaps=memoryTypes""",
        "Features": """VkPhysicalDeviceFeatures2 f64=features.shaderFloat64
            i64=features.shaderInt64 i16=features.shaderInt16""",
        "Storage16": "VkPhysicalDevice16BitStorageFeatures buffers=storageBuffer16BitAccess",
        "Storage8": "VkPhysicalDevice8BitStorageFeatures buffers=storageBuffer8BitAccess",
        "SmallTypes": "VkPhysicalDeviceShaderFloat16Int8Features f16=shaderFloat16 i8=shaderInt8",
        "Bfloat": "VkPhysicalDeviceShaderBfloat16FeaturesKHR bf16=shaderBFloat16Type",
        "Matrices": """VkPhysicalDeviceCooperativeMatrixFeaturesKHR
            robust_access=cooperativeMatrixRobustBufferAccess""",
        "PipelineRobustness": "VkPhysicalDevicePipelineRobustnessFeaturesEXT",
        "SubgroupTypes": "VkPhysicalDeviceShaderSubgroupExtendedTypesFeatures",
        "SubgroupControl": "VkPhysicalDeviceSubgroupSizeControlFeatures",
        "ScalarLayout": "VkPhysicalDeviceScalarBlockLayoutFeatures",
        "MemoryModel": "VkPhysicalDeviceVulkanMemoryModelFeatures",
        "IntegerDot": "VkPhysicalDeviceShaderIntegerDotProductFeatures",
        "Timelines": "VkPhysicalDeviceTimelineSemaphoreFeatures",
        "QueueInfo": """VkDeviceQueueCreateInfo family=queueFamilyIndex count=queueCount
            priorities=pQueuePriorities""",
        "DeviceInfo": """VkDeviceCreateInfo queues_count=queueCreateInfoCount
            queues=pQueueCreateInfos extensions_count=enabledExtensionCount
            extensions=ppEnabledExtensionNames""",
        "BufferInfo": "VkBufferCreateInfo size usage",
        "MemoryNeeds": "VkMemoryRequirements size alignment allowed=memoryTypeBits",
        "MemoryInfo": "VkMemoryAllocateInfo size=allocationSize memory_type=memoryTypeIndex",
        "ShaderInfo": "VkShaderModuleCreateInfo size=codeSize code=pCode",
        "Binding": """VkDescriptorSetLayoutBinding binding kind=descriptorType
            count=descriptorCount stages=stageFlags""",
        "SetLayoutInfo": """VkDescriptorSetLayoutCreateInfo bindings_count=bindingCount
            bindings=pBindings""",
        "LayoutInfo": """VkPipelineLayoutCreateInfo sets_count=setLayoutCount sets=pSetLayouts
            constants_count=pushConstantRangeCount constants=pPushConstantRanges""",
        "SubgroupSize": """VkPipelineShaderStageRequiredSubgroupSizeCreateInfo
            size=requiredSubgroupSize""",
        "ShaderStage": "VkPipelineShaderStageCreateInfo stage module name=pName",
        "Robustness": "VkPipelineRobustnessCreateInfoEXT storage_buffers=storageBuffers",
        "PipelineInfo": "VkComputePipelineCreateInfo stage layout",
        "SetPoolInfo": """VkDescriptorPoolCreateInfo sets=maxSets sizes_count=poolSizeCount
            sizes=pPoolSizes""",
        "SetInfo": """VkDescriptorSetAllocateInfo pool=descriptorPool
            layouts_count=descriptorSetCount layouts=pSetLayouts""",
        "SetWrite": """VkWriteDescriptorSet target=dstSet count=descriptorCount
            kind=descriptorType buffers=pBufferInfo""",
        "CommandPoolInfo": "VkCommandPoolCreateInfo flags family=queueFamilyIndex",
        "CommandBufferInfo": """VkCommandBufferAllocateInfo pool=commandPool
            count=commandBufferCount""",
        "BeginInfo": "VkCommandBufferBeginInfo flags",
        "Barrier": "VkMemoryBarrier written=srcAccessMask accessed=dstAccessMask",
        "SemaphoreInfo": "VkSemaphoreCreateInfo",
        "SemaphoreKind": "VkSemaphoreTypeCreateInfo kind=semaphoreType",
        "SignalledValues": """VkTimelineSemaphoreSubmitInfo
            values_count=signalSemaphoreValueCount values=pSignalSemaphoreValues""",
        "WaitInfo": """VkSemaphoreWaitInfo semaphores_count=semaphoreCount semaphores=pSemaphores
            values=pValues""",
        "SubmitInfo": """VkSubmitInfo commands_count=commandBufferCount commands=pCommandBuffers
            signals_count=signalSemaphoreCount signals=pSignalSemaphores""",
    },
)

_EDGE = """(unsigned char *) &(CUgraphEdgeData) {
    .from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
    .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC}"""

CUDA = Api(
    "cuda.h dlpack/dlpack.h",
    "CUDA_VERSION >= 12030 && DLPACK_MAJOR_VERSION * 100 + DLPACK_MINOR_VERSION >= 101",
    {
        **_each(
            "CU_DEVICE_ATTRIBUTE_",
            _MAX_THREADS="MAX_THREADS_PER_BLOCK",
            _MULTIPROCESSORS="MULTIPROCESSOR_COUNT",
            _MAJOR="COMPUTE_CAPABILITY_MAJOR",
            _MINOR="COMPUTE_CAPABILITY_MINOR",
            _MAX_SHARED_MEMORY="MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
        ),
        "_MAX_DYNAMIC_SHARED_MEMORY": C("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"),
        "_PREFERRED_SHARED_MEMORY_CARVEOUT": C(
            "CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT"
        ),
        "_DEVICE_MEMORY": C("CU_MEMORYTYPE_DEVICE"),
        "_PROGRAMMATIC_EDGE": [C(f"({_EDGE})[{i}]") for i in range(8)],
        "DEFAULT_STREAM": C("CU_STREAM_LEGACY"),
        "STREAM": C("CU_STREAM_LEGACY"),
        "_NON_BLOCKING": C("CU_STREAM_NON_BLOCKING"),
        "_OUT_OF_MEMORY": C("CUDA_ERROR_OUT_OF_MEMORY"),
        "_WITHOUT_TIMING": C("CU_EVENT_DISABLE_TIMING"),
        "CUDA": C("kDLCUDA"),
        "_CODES": {
            **dict.fromkeys((DType.I8, DType.I16, DType.I32, DType.I64), C("kDLInt")),
            **dict.fromkeys((DType.U8, DType.U16, DType.U32, DType.U64), C("kDLUInt")),
            **dict.fromkeys((DType.F16, DType.F32, DType.F64), C("kDLFloat")),
            DType.BF16: C("kDLBfloat"),
            DType.BOOL: C("kDLBool"),
            **{x: C(f"kDLFloat8_{x.value[2:]}") for x in DType if x.is_fp8},
        },
        "_PROGRAMMATIC_SERIALIZATION": C("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"),
        **dict.fromkeys(
            ("_HOPPER", "_MAX_EDGES", "_ONE_BYTE", "_OVER_HALF", "_TYPES", "_WMMA"), OURS
        ),
    },
    {
        "_KernelParameters": """CUDA_KERNEL_NODE_PARAMS_v1 function=func grid=gridDimX
            block=blockDimX shared_memory=sharedMemBytes arguments=kernelParams extra""",
        "_LaunchAttribute": "CUlaunchAttribute kind=id padding=pad value",
        "_LaunchConfig": """CUlaunchConfig grid=gridDimX block=blockDimX
            shared_memory=sharedMemBytes stream=hStream attributes=attrs
            attributes_count=numAttrs""",
        "_FillParameters": """CUDA_MEMSET_NODE_PARAMS target=dst pitch pattern=value
            pattern_size=elementSize width height""",
        # One end of a copy is the part of the structure that comes before the member after `:`.
        "_CopyEnd": """CUDA_MEMCPY3D:dstXInBytes origin=srcXInBytes memory=srcMemoryType
            host=srcHost device=srcDevice unused=srcArray""",
        "_CopyParameters": """CUDA_MEMCPY3D source=srcXInBytes target=dstXInBytes
            extent=WidthInBytes""",
        "_Tensor": """DLTensor data device_type=device.device_type device_id=device.device_id
            rank=ndim code=dtype.code bits=dtype.bits lanes=dtype.lanes lens=shape strides
            byte_offset""",
    },
)

ROCM = Api(
    "hip/hip_runtime_api.h",
    "HIP_VERSION_MAJOR >= 5",
    {
        **_each(
            "hipDeviceAttribute",
            _MAX_THREADS="MaxThreadsPerBlock",
            _MULTIPROCESSORS="MultiprocessorCount",
            _MAX_SHARED_MEMORY="MaxSharedMemoryPerBlock",
            _WARP_SIZE="WarpSize",
            _INTEGRATED="Integrated",
        ),
        "ANY_DIRECTION": C("hipMemcpyDefault"),
        "_NON_BLOCKING": C("hipStreamNonBlocking"),
        "_OUT_OF_MEMORY": C("hipErrorOutOfMemory"),
        "_WITHOUT_TIMING": C("hipEventDisableTiming"),
        "_PROPERTIES_BYTES": OURS,
    },
)

APIS = {"vulkan": VULKAN, "cuda": CUDA, "rocm": ROCM}
"""By the runtime's package."""
