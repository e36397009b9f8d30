//! Finding NVIDIA's devices and libraries.

use cudarc::driver::{
    CudaContext, DriverError, result,
    sys::{self, CUdevice_attribute as Attribute},
};

use super::{compiler, library};
use crate::device::{Adapter, Api, Handle, Survey, Target, Traits, Unit};

/// Earlier libraries lack some of the calls.
const LEAST_VERSION: i32 = 12;
const TOOLKIT: &str = "Install the CUDA toolkit 12 or 13, or";
const PATH: &str = "and put its folder on the library path";
/// A 32-bit address counts 16 bytes.
const LARGEST_BUFFER: usize = (16 << 32) - (1 << 20);

pub fn survey() -> Survey {
    let mut survey = Survey::default();
    // SAFETY: loading NVIDIA's driver has no conditions.
    if !unsafe { sys::is_culib_present() } {
        survey.notes.push("libcuda was not found. It comes with NVIDIA's driver.".into());
        return survey;
    }
    let count = CudaContext::device_count().unwrap_or_else(|error| {
        survey.notes.push(format!("NVIDIA's driver does not start: {}", super::describe(error)));
        0
    });
    if count == 0 {
        return survey;
    }
    let Some((major, minor)) = compiler::version() else {
        let remedy = format!("{TOOLKIT} `pip install nvidia-cuda-nvrtc`, {PATH}");
        survey
            .notes
            .push(format!("libnvrtc, which compiles the kernels, was not found. {remedy}."));
        return survey;
    };
    let mut driver = 0;
    // SAFETY: the call only writes the number.
    let _ = unsafe { sys::cuDriverGetVersion(&mut driver) };
    let driver = (driver / 1000, driver % 1000 / 10);
    let versions = format!("CUDA {}.{}, NVRTC {major}.{minor}", driver.0, driver.1);
    if driver.0.min(major) < LEAST_VERSION {
        survey.notes.push(format!("Found {versions}, but both must be {LEAST_VERSION} or later."));
        return survey;
    }
    let library = library::version().filter(|version| version / 10_000 >= LEAST_VERSION as usize);
    if library.is_none() {
        let remedy = format!("{TOOLKIT} `pip install nvidia-cublas`, {PATH}");
        survey
            .notes
            .push(format!("libcublasLt was not found, so long prompts are slower. {remedy}."));
    }
    let versions = versions + &library.map_or(String::new(), |own| format!(", cuBLASLt {own}"));
    for ordinal in 0..count as usize {
        match adapter(ordinal, &versions, library.is_some()) {
            Ok(adapter) => survey.adapters.push(adapter),
            Err(error) => survey
                .notes
                .push(format!("CUDA device {ordinal} does not start: {}", super::describe(error))),
        }
    }
    survey
}

fn adapter(ordinal: usize, versions: &str, has_library: bool) -> Result<Adapter, DriverError> {
    let context = CudaContext::new(ordinal)?;
    // SAFETY: no buffer is cudarc's. With tracking, each first stream would wait for the whole
    // device, and spoil any capture of another program's.
    unsafe { context.disable_event_tracking() };
    let (major, minor) = context.compute_capability()?;
    let (generation, (free_bytes, total_bytes)) =
        ((10 * major + minor) as usize, result::mem_get_info()?);
    Ok(Adapter {
        api: Api::Cuda,
        name: context.name()?,
        driver: versions.into(),
        free_bytes,
        total_bytes,
        largest_buffer: LARGEST_BUFFER,
        is_software: false,
        shares_memory: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        traits: Traits {
            target: Target::Cuda { generation },
            lanes: 32,
            shared_bytes: context
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
            unit: if generation >= 80 { Unit::Open } else { Unit::None },
            has_library: has_library && generation >= 80,
        },
        handle: Handle::Cuda(context),
    })
}
