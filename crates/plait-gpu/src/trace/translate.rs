//! From a recording to CUDA C++, SPIR-V or Metal's shading language, through CubeCL.

use std::{collections::HashMap, fmt::Display};

use cubecl_core::{
    VulkanCompilationOptions, WgpuCompilationOptions,
    ir::{UIntKind, types::ArrayType},
    prelude::{
        AddressType, CubeDim, ElemType, ExecutionMode, KernelBuilder, KernelDefinition,
        KernelSettings,
    },
};
use cubecl_cpp::{
    shared::{CompilationOptions, CppCompiler},
    target::{Cuda, Metal},
};
use cubecl_runtime::compiler::Compiler;
use cubecl_spirv::SpirvCompiler;
use plait_plan::{Error, Result};

use super::{Element, Kernel, Values};
use crate::device::Target;

/// A kernel in a form that a driver or its compiler takes.
pub struct Code {
    pub bytes: Vec<u8>,
    pub shared_bytes: usize,
}

impl Kernel {
    /// The bytes of pushed constants that every Vulkan device has room for.
    pub const PUSHED_BYTES: usize = 128;

    fn define(&self, address: AddressType) -> KernelDefinition {
        let size = CubeDim::new_1d(self.threads as u32).into();
        let settings = KernelSettings::new(size, ExecutionMode::Unchecked, address);
        let mut builder = KernelBuilder::new(settings.kernel_name(self.name));
        let mut values = Values {
            registers: vec![None; self.registers as usize],
            views: Vec::new(),
            shared: Vec::new(),
        };
        for &(_, words) in &self.views {
            values.views.push(builder.buffer(Element::Word.run(&builder.scope, words)));
        }
        for _ in &self.parameters {
            builder.scalar(ElemType::UInt(UIntKind::U32));
        }
        let scope = &builder.scope;
        for &(element, words, len) in &self.shared {
            let array = ArrayType::get(scope.ctx(), element.run(scope, words), len);
            values.shared.push(scope.create_shared(array, Some(16)));
        }
        self.steps.iter().for_each(|step| step(scope, &mut values));
        builder.build()
    }

    /// Its source or binary for the device that it was recorded for.
    pub fn translate(&self) -> Result<Code> {
        let mut options = CompilationOptions::default();
        let text = |source: String, shared_bytes| Code { bytes: source.into(), shared_bytes };
        let code = match self.traits.target {
            Target::Cuda { .. } => {
                options.supports_features.grid_constants = true;
                let kernel =
                    CppCompiler::<Cuda>::default().compile(self.define(AddressType::U64), &options);
                // Views of one buffer overlap, and no load may move ahead of `await_inputs`.
                kernel.map(|kernel| {
                    text(kernel.source.replace("__restrict__", ""), kernel.shared_memory_size)
                })
            }
            Target::Metal => CppCompiler::<Metal>::default()
                .compile(self.define(AddressType::U32), &options)
                .map(|kernel| text(kernel.source, kernel.shared_memory_size)),
            Target::Vulkan => {
                let vulkan = VulkanCompilationOptions {
                    max_spirv_version: (1, 5),
                    max_vector_size: 4,
                    push_constant_size: Self::PUSHED_BYTES,
                    ..Default::default()
                };
                let options = WgpuCompilationOptions { vulkan, ..Default::default() };
                SpirvCompiler.compile(self.define(AddressType::U32), &options).map(|kernel| Code {
                    bytes: bytemuck::cast_slice(&mend_shared_types(kernel.assembled_module))
                        .to_vec(),
                    shared_bytes: kernel.shared_size,
                })
            }
        };
        let invalid = |cause: &dyn Display| {
            Error::Device(format!("the {} kernel is invalid: {cause}", self.name))
        };
        let (code, limit) = (code.map_err(|cause| invalid(&cause))?, self.traits.shared_bytes);
        if code.shared_bytes > limit {
            return Err(invalid(&format!(
                "it needs {} bytes of shared memory, not {limit}",
                code.shared_bytes
            )));
        } else if self.traits.target == Target::Vulkan
            && 8 * (self.views.len() + 1) > Self::PUSHED_BYTES
        {
            return Err(invalid(&format!("it has {} views of buffers", self.views.len())));
        }
        Ok(code)
    }
}

/// CubeCL 0.11.4 declares each array of shared memory as a pointer to such an array.
fn mend_shared_types(mut module: Vec<u32>) -> Vec<u32> {
    const HEADER: usize = 5;
    const TYPE_POINTER: u32 = 32;
    const VARIABLE: u32 = 59;
    const WORKGROUP: u32 = 4;
    let (mut rest, mut pointees) = (&mut module[HEADER..], HashMap::new());
    while let Some(&first) = rest.first() {
        match (first & 0xffff, rest.split_off_mut(..first as usize >> 16)) {
            (TYPE_POINTER, Some(&mut [_, id, WORKGROUP, pointee])) => {
                pointees.extend([(id, pointee)])
            }
            (VARIABLE, Some([_, kind, _, WORKGROUP])) => *kind = pointees[&*kind],
            _ => {}
        }
    }
    module
}
