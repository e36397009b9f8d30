//! What CubeCL's SPIR-V needs of Vulkan and wgpu does not offer: buffers that have addresses.

use ash::vk;
use wgpu::hal::{api::Vulkan, vulkan};

/// The memory of a device: how much is free, how much there is, and the most for one buffer.
/// `None` if the device lacks Vulkan 1.2's buffer addresses or memory model.
pub fn memory(adapter: &wgpu::Adapter) -> Option<[usize; 3]> {
    let mut features = vk::PhysicalDeviceVulkan12Features::default();
    let mut limits = vk::PhysicalDeviceMaintenance3Properties::default();
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    // SAFETY: these are queries of a live device, with structures that its version or its list of
    // extensions says it knows.
    let heaps = unsafe {
        let adapter = adapter.as_hal::<Vulkan>()?;
        let (instance, device) =
            (adapter.shared_instance().raw_instance(), adapter.raw_physical_device());
        let capabilities = adapter.physical_device_capabilities();
        if capabilities.properties().api_version < vk::API_VERSION_1_2 {
            return None;
        }
        instance.get_physical_device_features2(
            device,
            &mut vk::PhysicalDeviceFeatures2::default().push_next(&mut features),
        );
        instance.get_physical_device_properties2(
            device,
            &mut vk::PhysicalDeviceProperties2::default().push_next(&mut limits),
        );
        let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
        if capabilities.supports_extension(ash::ext::memory_budget::NAME) {
            memory = memory.push_next(&mut budget);
        }
        instance.get_physical_device_memory_properties2(device, &mut memory);
        memory.memory_properties
    };
    let local = heaps
        .memory_heaps_as_slice()
        .iter()
        .enumerate()
        .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;
    let free = match budget.heap_budget[index] {
        0 => heap.size,
        allowed => allowed.saturating_sub(budget.heap_usage[index]),
    };
    let is_able = features.buffer_device_address & features.vulkan_memory_model == vk::TRUE;
    is_able
        .then(|| [free, heap.size, limits.max_memory_allocation_size].map(|bytes| bytes as usize))
}

/// Opens a device that [`memory`] found able.
pub fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor,
) -> Result<(wgpu::Device, wgpu::Queue), String> {
    let mut addresses =
        vk::PhysicalDeviceBufferDeviceAddressFeatures::default().buffer_device_address(true);
    let features = descriptor.required_features | wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
    let has_matrices = features == descriptor.required_features;
    // SAFETY: the device has every feature that is asked for, and wgpu gets the one that it opened.
    unsafe {
        let raw = adapter.as_hal::<Vulkan>().ok_or("it is not a Vulkan device")?;
        let addresses = &mut addresses;
        let extend = Box::new(move |arguments: vulkan::CreateDeviceCallbackArgs| {
            // wgpu turns the memory model on only together with cooperative matrices.
            if !has_matrices {
                *arguments.device_features = raw_features(adapter, features, arguments.extensions);
            }
            arguments.create_info.p_next = std::ptr::from_mut(addresses).cast();
        });
        let opened = raw.open_with_callback(
            descriptor.required_features,
            &descriptor.required_limits,
            &descriptor.memory_hints,
            Some(extend),
        );
        adapter
            .create_device_from_hal(opened.map_err(|error| error.to_string())?, descriptor)
            .map_err(|error| error.to_string())
    }
}

/// Vulkan's form of some features. Those of extensions that are not listed are left out.
fn raw_features(
    adapter: &wgpu::Adapter,
    features: wgpu::Features,
    extensions: &[&'static std::ffi::CStr],
) -> vulkan::PhysicalDeviceFeatures {
    // SAFETY: nothing is done to the adapter.
    let raw = unsafe { adapter.as_hal::<Vulkan>() }.expect("it is a Vulkan device");
    raw.physical_device_features(extensions, features)
}

/// A buffer in the device's own memory, and its address.
pub fn allocate(
    device: &wgpu::Device,
    descriptor: &wgpu::BufferDescriptor,
) -> Result<(wgpu::Buffer, u64), vk::Result> {
    use vk::BufferUsageFlags as Usage;
    let usage = Usage::STORAGE_BUFFER
        | Usage::TRANSFER_SRC
        | Usage::TRANSFER_DST
        | Usage::SHADER_DEVICE_ADDRESS;
    // SAFETY: the device was opened with buffer addresses. The buffer is bound to memory that suits
    // it before wgpu takes both over, and is released here if that fails.
    unsafe {
        let hal = device.as_hal::<Vulkan>().ok_or(vk::Result::ERROR_UNKNOWN)?;
        let (raw, instance) = (hal.raw_device(), hal.shared_instance().raw_instance());
        let buffer = raw.create_buffer(
            &vk::BufferCreateInfo::default().size(descriptor.size).usage(usage),
            None,
        )?;
        let needs = raw.get_buffer_memory_requirements(buffer);
        let kinds = instance.get_physical_device_memory_properties(hal.raw_physical_device());
        let kind = (0..).zip(kinds.memory_types_as_slice()).find(|(index, kind)| {
            needs.memory_type_bits >> index & 1 == 1
                && kind.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL)
        });
        let mut flags =
            vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let request =
            vk::MemoryAllocateInfo::default().allocation_size(needs.size).push_next(&mut flags);
        let memory = kind.ok_or(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY).and_then(|(index, _)| {
            let memory = raw.allocate_memory(&request.memory_type_index(index), None)?;
            raw.bind_buffer_memory(buffer, memory, 0)
                .map(|()| memory)
                .inspect_err(|_| raw.free_memory(memory, None))
        });
        let memory = memory.inspect_err(|_| raw.destroy_buffer(buffer, None))?;
        let address =
            raw.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(buffer));
        let buffer = vulkan::Buffer::from_raw_managed(buffer, memory, 0, needs.size);
        Ok((device.create_buffer_from_hal::<Vulkan>(buffer, descriptor), address))
    }
}
