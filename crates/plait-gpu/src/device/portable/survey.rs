//! Finding Vulkan's and Metal's devices.

use wgpu::{CooperativeScalarType as Number, DeviceType, Features};

use crate::device::{Adapter, Api, Handle, Survey, Target, Traits, Unit};

/// Kernels index a buffer with 32 bits, which a driver may multiply by the size of an element.
const LARGEST_BUFFER: usize = (4 << 30) - (4 << 20);
/// The lines, columns and steps of the cooperative matrices that kernels can use, best first.
const SIZES: [[usize; 3]; 4] = [[16, 16, 16], [8, 16, 16], [8, 8, 16], [8, 8, 8]];

pub const NEEDED: Features = Features::SUBGROUP
    .union(Features::SHADER_F16)
    .union(Features::IMMEDIATES)
    .union(Features::PASSTHROUGH_SHADERS);

pub fn survey(api: Api) -> Survey {
    let mut survey = Survey::default();
    let backends = if api == Api::Metal { wgpu::Backends::METAL } else { wgpu::Backends::VULKAN };
    if !wgpu::Instance::enabled_backend_features().contains(backends) {
        survey.notes.push(format!("This system has no {api:?}."));
        return survey;
    }
    let flags = wgpu::InstanceFlags::empty().with_env();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    for found in pollster::block_on(instance.enumerate_adapters(backends)) {
        let name = found.get_info().name;
        match adapter(api, found) {
            Ok(adapter) => survey.adapters.push(adapter),
            Err(lack) => {
                survey.notes.push(format!("{name} lacks {lack}. A newer driver may have it."))
            }
        }
    }
    if survey.adapters.is_empty() && survey.notes.is_empty() {
        survey.notes.push(match api {
            Api::Metal => "Metal has no device.".into(),
            _ => "Vulkan has no device. It needs the loader (libvulkan1 on Debian and Ubuntu) and \
                  a driver (NVIDIA's own, or mesa-vulkan-drivers for AMD and Intel)."
                .into(),
        });
    }
    survey
}

fn adapter(api: Api, found: wgpu::Adapter) -> Result<Adapter, String> {
    let (info, limits, missing) = (found.get_info(), found.limits(), NEEDED - found.features());
    if !missing.is_empty() {
        return Err(missing.iter_names().map(|(name, _)| name).collect::<Vec<_>>().join(", "));
    } else if limits.max_compute_invocations_per_workgroup < 512
        || limits.max_compute_workgroup_storage_size < 32 << 10
    {
        return Err("blocks of 512 threads with 32 KB of shared memory".into());
    }
    let [free_bytes, total_bytes, largest_buffer] =
        memory(&found).ok_or("Vulkan 1.2 with buffer addresses")?;
    let offered = found.cooperative_matrix_properties();
    let is_offered = |size: &[usize; 3]| {
        offered.iter().any(|own| {
            [own.m_size, own.n_size, own.k_size].map(|side| side as usize) == *size
                && (own.ab_type, own.cr_type, own.saturating_accumulation)
                    == (Number::F16, Number::F32, false)
        })
    };
    // wgpu reports a range for Metal, but Apple's own processors always have 32.
    let (lanes, width) = match api {
        Api::Metal
            if info.device_type == DeviceType::IntegratedGpu && info.name.starts_with("Apple") =>
        {
            (32, 32)
        }
        _ => (info.subgroup_min_size as usize, info.subgroup_max_size as usize),
    };
    let has_matrices = found.features().contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
    let size = SIZES.into_iter().find(is_offered).filter(|_| has_matrices);
    Ok(Adapter {
        api,
        driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
        name: info.name,
        free_bytes,
        total_bytes,
        largest_buffer: largest_buffer.min(limits.max_buffer_size as usize).min(LARGEST_BUFFER),
        is_software: info.device_type == DeviceType::Cpu,
        shares_memory: info.device_type != DeviceType::DiscreteGpu,
        traits: Traits {
            target: if api == Api::Metal { Target::Metal } else { Target::Vulkan },
            lanes: lanes.clamp(1, 32),
            shared_bytes: limits.max_compute_workgroup_storage_size as usize,
            unit: size.map_or(Unit::None, |size| Unit::Closed { size, width: width.max(32) }),
            has_library: false,
        },
        handle: Handle::Portable(found),
    })
}

#[cfg(not(target_vendor = "apple"))]
use super::vulkan::memory;

/// wgpu does not say how much memory Metal may use, but its largest buffer is within that.
#[cfg(target_vendor = "apple")]
fn memory(adapter: &wgpu::Adapter) -> Option<[usize; 3]> {
    Some([adapter.limits().max_buffer_size as usize; 3])
}
