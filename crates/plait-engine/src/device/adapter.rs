//! The GPU backend.

use std::{path::Path, sync::Arc};

use plait_gpu::{Adapter, Api, GpuOptions};
use plait_plan::{Host, Op, Plan, Program, Result, Settings, StateLayout};

use super::{Backend, Device, Gpu, Survey};

pub fn survey(device: Device) -> Survey {
    let plait_gpu::Survey { adapters, notes } = plait_gpu::survey(match device {
        Device::Cuda => Api::Cuda,
        Device::Vulkan => Api::Vulkan,
        Device::Metal => Api::Metal,
        Device::Auto | Device::Cpu => unreachable!("{device} is no API"),
    });
    let describe = |adapter: Adapter| Gpu {
        device,
        name: adapter.name.clone(),
        driver: adapter.driver.clone(),
        free_bytes: adapter.free_bytes,
        total_bytes: adapter.total_bytes,
        is_software: adapter.is_software,
        shares_memory: adapter.shares_memory || adapter.is_software,
        has_matrix_units: adapter.has_matrix_units(),
        backend: Arc::new(adapter),
    };
    let adapters = adapters.into_iter().map(Adapter::without_imitated_units);
    Survey { gpus: adapters.map(describe).collect(), notes }
}

impl Backend for Adapter {
    fn step_rows(&self) -> usize {
        Adapter::step_rows(self)
    }

    fn arithmetic(&self) -> String {
        Adapter::arithmetic(self)
    }

    fn state_limit(&self) -> usize {
        plait_gpu::state_limit(self)
    }

    fn state_layout(&self, plan: &Plan, settings: &Settings) -> StateLayout {
        plait_gpu::state_layout(plan, settings)
    }

    fn memory_needed(
        &self,
        plan: &Plan,
        settings: &Settings,
        hosted: &dyn Fn(&Op) -> bool,
    ) -> usize {
        plait_gpu::memory_needed(plan, settings, self, hosted)
    }

    fn compile(
        &self,
        plan: &Plan,
        settings: &Settings,
        state_bytes: usize,
        kernels: Option<&Path>,
        host: Option<Box<dyn Host>>,
    ) -> Result<Box<dyn Program>> {
        let kernel_cache = kernels.map(Path::to_owned);
        let options = GpuOptions { adapter: self.clone(), state_bytes, kernel_cache };
        plait_gpu::compile(plan, settings, &options, host)
    }
}
