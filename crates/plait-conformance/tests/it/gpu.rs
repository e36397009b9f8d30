//! The GPU backend, as the tests use it.

use std::{env, sync::OnceLock};

use plait_gpu::{Adapter, Api, GpuOptions, Survey};
use plait_plan::{Plan, Program, Result, Settings};

/// No test holds more states at once.
const STATES: usize = 16;

/// The first device of the API of this name.
pub fn adapter(name: &str) -> Adapter {
    const APIS: [Api; 3] = [Api::Cuda, Api::Vulkan, Api::Metal];
    static SURVEYS: [OnceLock<Survey>; 3] = [const { OnceLock::new() }; 3];
    let index = APIS.iter().position(|api| api.to_string() == name).expect("an API's name");
    let Survey { adapters, notes } = SURVEYS[index].get_or_init(|| plait_gpu::survey(APIS[index]));
    adapters.first().unwrap_or_else(|| panic!("there is no {name} device: {notes:?}")).clone()
}

/// Compiled kernels are kept in the folder that `PLAIT_TEST_KERNELS` names, if it is set.
pub fn compile(plan: &Plan, settings: &Settings, adapter: &Adapter) -> Result<Box<dyn Program>> {
    let wanted = STATES * plait_gpu::state_layout(plan, settings).growth_bytes(settings.context);
    let options = GpuOptions {
        adapter: adapter.clone(),
        state_bytes: wanted.max(1 << 20).min(plait_gpu::state_limit(adapter)),
        kernel_cache: env::var_os("PLAIT_TEST_KERNELS").map(Into::into),
    };
    plait_gpu::compile(plan, settings, &options, None)
}
