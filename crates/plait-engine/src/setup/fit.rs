//! Choosing a device, and what to give up so that a model fits there.

use std::path::PathBuf;

use plait_plan::Op;

use super::{Options, Setup, split::Split};
use crate::{Device, Error, Gpu, Result, Survey, device::trial, disk};

/// A default context shrinks to fit in memory, but one smaller than this is of little use.
const LEAST_DEFAULT_CONTEXT: usize = 1024;
/// Matrices leave a GPU before a default context shrinks below this.
const FAIR_CONTEXT: usize = 8192;
/// Smaller steps make prefill much slower, so matrices leave a GPU first.
const FAIR_STEP_ROWS: usize = 512;

/// A GPU, and a model's place on it.
#[derive(Clone, Debug)]
pub(super) struct Placed {
    pub gpu: Gpu,
    pub split: Split,
    /// Its memory that may be used.
    pub available: usize,
    pub kernels: Option<PathBuf>,
}

/// The first of `0..count` that passes a `test` which all later ones pass too, or `count`.
fn first_passing(count: usize, mut test: impl FnMut(usize) -> bool) -> usize {
    // It is nearly always the first.
    if count == 0 || test(0) {
        return 0;
    }
    let (mut failing, mut passing) = (0, count);
    while passing - failing > 1 {
        let middle = failing.midpoint(passing);
        *(if test(middle) { &mut passing } else { &mut failing }) = middle;
    }
    passing
}

impl Setup {
    /// Moves a setup that has all it wants to the first GPU of `surveys` that will do.
    pub(super) fn place(
        mut self,
        options: &Options,
        surveys: impl Iterator<Item = Survey>,
    ) -> Result<Self> {
        let (is_auto, mut notes) = (options.device == Device::Auto, Vec::new());
        let gpus = surveys.flat_map(|survey| {
            notes.extend(survey.notes);
            survey.gpus
        });
        for gpu in gpus {
            let kernels = options.kernel_cache.as_deref().map(disk::kernel_folder).transpose();
            let kernels = kernels.unwrap_or_else(|error| {
                self.notes.push(format!("compiled kernels are not kept: {error}"));
                None
            });
            let tried = trial::check(&gpu, kernels.as_deref());
            let setup = tried.map(|()| self.clone().fit_to_gpu(options, gpu, kernels));
            if !is_auto {
                return setup;
            }
            match setup.and_then(|setup| setup.check_memory().map(|()| setup)) {
                Ok(setup) => return Ok(setup),
                Err(error) => self.notes.push(format!("a GPU is passed over: {error}")),
            }
        }
        match options.device {
            Device::Auto | Device::Cpu => Ok(self.fit_to_cpu(options)),
            device => Err(Error::NoGpu { device, notes }),
        }
    }

    /// The most tokens that a step could have, up to `rows` unless the options say otherwise.
    fn step_rows_within(&self, rows: usize, options: &Options) -> usize {
        options.step_rows.unwrap_or(rows).min(self.context().saturating_mul(self.sequences))
    }

    fn fit_to_cpu(mut self, options: &Options) -> Self {
        let wanted = self.context();
        self.settings.max_rows = self.step_rows_within(plait_cpu::STEP_ROWS, options);
        self.settings.context = options.context.unwrap_or(wanted.min(LEAST_DEFAULT_CONTEXT));
        let has_experts = self.plan.nodes().iter().any(|node| matches!(node.op, Op::Experts(_)));
        self.cpu.stream_experts = has_experts && self.check_memory().is_err();
        self.grow_context(wanted);
        self
    }

    fn fit_to_gpu(mut self, options: &Options, gpu: Gpu, kernels: Option<PathBuf>) -> Self {
        let wanted = self.context();
        let rows = self.step_rows_within(gpu.backend.step_rows(), options);
        let available = options.gpu_memory.unwrap_or(usize::MAX).min(gpu.free_bytes);
        let split = Split::new(&self.plan);
        let parts = split.parts();
        self.placed = Some(Placed { gpu, split, available, kernels });

        let fair_rows = options.step_rows.map_or(rows.min(FAIR_STEP_ROWS), |_| rows);
        self.settings.max_rows = fair_rows;
        let context_within = |most| options.context.unwrap_or(wanted.min(most));
        for context in [FAIR_CONTEXT, LEAST_DEFAULT_CONTEXT] {
            self.settings.context = context_within(context);
            let hosted = first_passing(parts, |hosted| self.host(hosted));
            if self.host(hosted) {
                break;
            }
        }
        // Larger steps make windows take more, so they come after a fair context.
        if self.context() >= context_within(FAIR_CONTEXT) {
            self.settings.max_rows = rows;
        }
        while self.step_rows() > fair_rows && !self.fits_with_margin() {
            self.settings.max_rows = fair_rows.max(self.step_rows() / 2);
        }
        self.grow_context(wanted);
        self
    }

    /// Leaves this many parts of the model on the CPU, and says whether the rest fits.
    fn host(&mut self, parts: usize) -> bool {
        let placed = self.placed.as_mut().expect("it has a GPU");
        placed.split.hosted = parts;
        let (can_stream, is_shared) = (placed.split.hosts_experts(), placed.gpu.shares_memory);
        self.cpu.stream_experts = false;
        if can_stream {
            let shared = if is_shared { self.total_bytes() } else { 0 };
            let room = self.host_available - self.host_available / 20;
            self.cpu.stream_experts = self.hosted_bytes().saturating_add(shared) > room;
        }
        self.fits_with_margin()
    }

    /// Raises the context as far toward `wanted` as fits.
    fn grow_context(&mut self, wanted: usize) {
        let cut = first_passing(wanted - self.context(), |cut| {
            self.settings.context = wanted - cut;
            self.fits_with_margin()
        });
        self.settings.context = wanted - cut;
    }
}
