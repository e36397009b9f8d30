//! Vulkan's and Metal's devices, through wgpu.
//!
//! On Vulkan, a launch pushes the addresses of its buffers and of its parameters. On Metal, it binds
//! them. wgpu cannot submit commands twice, so a pass that repeats is encoded again while it runs.

mod survey;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

use std::{
    borrow::Cow,
    collections::HashMap,
    iter,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use plait_plan::{Error, Result};
use rayon::prelude::*;
pub use survey::survey;
use wgpu::{BufferUsages as Usage, BufferUses};

use super::{Command, Device, HostBuffer, Launch, out_of_memory};
use crate::{
    tables::Shape,
    trace::{Buffer, Code, Kernel},
};

const IS_METAL: bool = cfg!(target_vendor = "apple");
/// Any device can bind a buffer from a multiple of this.
const BINDING_ALIGNMENT: usize = 256;
/// wgpu keeps a copy of what is written until the next submission, so one is made this often.
const UNSENT_BYTES: usize = 16 << 20;

struct Allocation {
    buffer: wgpu::Buffer,
    /// Zero on Metal.
    address: u64,
}

/// How a launch gets its buffers.
enum Arguments {
    Pushed(Vec<u64>),
    Bound(wgpu::BindGroup),
}

/// The arguments of some commands, and any encoding of them that is ready to submit.
struct Prepared {
    parameters: Allocation,
    arguments: Vec<Arguments>,
    ready: Option<(Shape, wgpu::CommandBuffer)>,
}

pub struct Portable {
    device: wgpu::Device,
    queue: wgpu::Queue,
    buffers: HashMap<Buffer, Allocation>,
    pipelines: Vec<wgpu::ComputePipeline>,
    prepared: HashMap<usize, Prepared>,
    /// What the host reads through, and what a copy within one buffer goes through.
    readable: Mutex<Option<wgpu::Buffer>>,
    between: Option<wgpu::Buffer>,
    written: AtomicUsize,
    failure: Arc<OnceLock<String>>,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::Device(format!("the GPU failed: {cause}"))
}

fn launches(commands: &[Command]) -> impl Iterator<Item = &Launch> {
    commands.iter().map(|command| match command {
        Command::Launch(launch) => launch,
        Command::Library(_) => unreachable!("only CUDA has a library"),
    })
}

impl Portable {
    pub fn new(adapter: &wgpu::Adapter) -> Result<Self> {
        let descriptor = wgpu::DeviceDescriptor {
            required_features: survey::NEEDED
                | adapter.features() & wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
            required_limits: adapter.limits(),
            // SAFETY: the experiments are cooperative matrices, which the first use of a device checks.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        #[cfg(not(target_vendor = "apple"))]
        let (device, queue) = vulkan::open(adapter, &descriptor).map_err(failed)?;
        #[cfg(target_vendor = "apple")]
        let (device, queue) =
            pollster::block_on(adapter.request_device(&descriptor)).map_err(failed)?;
        let failure = Arc::<OnceLock<String>>::default();
        let (on_error, on_loss) = (Arc::clone(&failure), Arc::clone(&failure));
        device.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        device.set_device_lost_callback(move |_, message| drop(on_loss.set(message)));
        let (buffers, prepared, readable) = (HashMap::new(), HashMap::new(), Mutex::default());
        Ok(Self {
            device,
            queue,
            buffers,
            pipelines: Vec::new(),
            prepared,
            readable,
            between: None,
            written: AtomicUsize::new(0),
            failure,
        })
    }

    fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(failed(cause)))
    }

    fn wait(&self) -> Result<()> {
        self.device.poll(wgpu::PollType::wait_indefinitely()).map_err(failed)?;
        self.check()
    }

    fn submit(&self, encode: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encode(&mut encoder);
        self.queue.submit([encoder.finish()]);
        self.check()
    }

    fn reserve(&self, purpose: Buffer, bytes: usize) -> Result<Allocation> {
        let descriptor =
            descriptor(bytes.max(16).next_multiple_of(16), Usage::STORAGE | Usage::COPY_SRC);
        #[cfg(not(target_vendor = "apple"))]
        let allocation = vulkan::allocate(&self.device, &descriptor).ok();
        #[cfg(target_vendor = "apple")]
        let allocation = {
            let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
            let buffer = self.device.create_buffer(&descriptor);
            pollster::block_on(scope.pop()).is_none().then_some((buffer, 0))
        };
        let held = || self.buffers.values().map(|own| own.buffer.size() as usize).sum();
        let (buffer, address) = allocation.ok_or_else(|| out_of_memory(purpose, bytes, held()))?;
        Ok(Allocation { buffer, address })
    }

    /// The buffer in `slot`, replaced if it is smaller than `bytes`.
    fn at_least<'a>(
        device: &wgpu::Device,
        slot: &'a mut Option<wgpu::Buffer>,
        bytes: usize,
        usage: Usage,
    ) -> &'a wgpu::Buffer {
        slot.take_if(|buffer| buffer.size() < bytes as u64);
        slot.get_or_insert_with(|| device.create_buffer(&descriptor(bytes, usage)))
    }

    fn pipeline(&self, code: &Code, kernel: &Kernel) -> wgpu::ComputePipeline {
        let entry = wgpu::PassthroughShaderEntryPoint {
            name: kernel.name.into(),
            workgroup_size: (kernel.threads as u32, 1, 1),
        };
        let source = wgpu::ShaderModuleDescriptorPassthrough {
            entry_points: vec![entry].into(),
            spirv: (!IS_METAL).then(|| Cow::Owned(bytemuck::pod_collect_to_vec(&code.bytes))),
            msl: IS_METAL.then(|| String::from_utf8_lossy(&code.bytes)),
            ..Default::default()
        };
        // SAFETY: the code is CubeCL's, or a copy whose checksum holds. The graph that it was
        // recorded from keeps its accesses within the buffers.
        let module = unsafe { self.device.create_shader_module_passthrough(source) };
        let binding = |index: usize| wgpu::BindGroupLayoutEntry {
            binding: index as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: index == kernel.views.len() },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let group = IS_METAL.then(|| {
            let entries: Vec<_> = (0..=kernel.views.len()).map(binding).collect();
            self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &entries,
            })
        });
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &group.iter().map(Some).collect::<Vec<_>>(),
            immediate_size: if IS_METAL { 0 } else { 8 * (kernel.views.len() as u32 + 1) },
        });
        self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(kernel.name),
            layout: Some(&layout),
            module: &module,
            entry_point: Some(kernel.name),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        })
    }

    fn prepare(&self, commands: &[Command]) -> Result<Prepared> {
        let (mut words, mut offsets) = (Vec::new(), Vec::new());
        for launch in launches(commands) {
            offsets.push(4 * words.len() as u64);
            words.extend(&launch.parameters);
            // CubeCL puts the lengths of the views after the parameters, though no kernel reads them.
            words.resize(
                (words.len() + 2 * launch.views.len() + 2).next_multiple_of(BINDING_ALIGNMENT / 4),
                0_u32,
            );
        }
        let parameters = self.reserve(Buffer::Tables, 4 * words.len())?;
        self.queue.write_buffer(&parameters.buffer, 0, bytemuck::cast_slice(&words));
        let arguments = launches(commands).zip(offsets).map(|(launch, offset)| {
            let places = launch
                .views
                .iter()
                .map(|view| (&self.buffers[view], 0))
                .chain([(&parameters, offset)]);
            if !IS_METAL {
                return Arguments::Pushed(
                    places.map(|(own, offset)| own.address + offset).collect(),
                );
            }
            let entries = (0..).zip(places).map(|(binding, (own, offset))| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer: &own.buffer,
                    offset,
                    size: None,
                }),
            });
            let (layout, entries) = (
                self.pipelines[launch.kernel].get_bind_group_layout(0),
                entries.collect::<Vec<_>>(),
            );
            Arguments::Bound(self.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &layout,
                entries: &entries,
            }))
        });
        Ok(Prepared { arguments: arguments.collect(), parameters, ready: None })
    }

    fn encode(
        &self,
        commands: &[Command],
        prepared: &Prepared,
        shape: Shape,
    ) -> wgpu::CommandBuffer {
        fn used(own: &Allocation) -> wgpu::BufferTransition<&wgpu::Buffer> {
            wgpu::BufferTransition { buffer: &own.buffer, state: BufferUses::STORAGE_READ_WRITE }
        }
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (index, (launch, arguments)) in launches(commands).zip(&prepared.arguments).enumerate()
        {
            pass.set_pipeline(&self.pipelines[launch.kernel]);
            match arguments {
                Arguments::Bound(group) => pass.set_bind_group(0, group, &[]),
                Arguments::Pushed(addresses) => {
                    pass.set_immediates(0, bytemuck::cast_slice(addresses));
                    // wgpu cannot see what addresses reach, so it is told where barriers belong.
                    if index == 0 {
                        pass.transition_resources(
                            self.buffers.values().chain([&prepared.parameters]).map(used),
                            iter::empty(),
                        );
                    } else {
                        let written = [Buffer::Work, Buffer::State]
                            .map(|buffer| used(&self.buffers[&buffer]));
                        pass.transition_resources(written.into_iter(), iter::empty());
                    }
                }
            }
            let [x, y, z] = (launch.grid)(shape).map(|side| side as u32);
            pass.dispatch_workgroups(x, y, z);
        }
        drop(pass);
        encoder.finish()
    }
}

fn descriptor(bytes: usize, usage: Usage) -> wgpu::BufferDescriptor<'static> {
    wgpu::BufferDescriptor {
        label: None,
        size: bytes as u64,
        usage: usage | Usage::COPY_DST,
        mapped_at_creation: false,
    }
}

impl Device for Portable {
    fn allocate(&mut self, buffer: Buffer, bytes: usize) -> Result<()> {
        self.wait()?;
        self.prepared.clear();
        self.buffers.insert(buffer, self.reserve(buffer, bytes)?);
        self.check()
    }

    fn host_buffer(&self, len: usize) -> Result<HostBuffer> {
        Ok(Box::new(vec![0.0; len]))
    }

    fn write(&self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.queue.write_buffer(&self.buffers[&buffer].buffer, offset as u64, bytes);
        let before = self.written.fetch_add(bytes.len(), Ordering::Relaxed);
        if before % UNSENT_BYTES + bytes.len() >= UNSENT_BYTES {
            self.queue.submit([]);
            return self.wait();
        }
        self.check()
    }

    fn read(&self, buffer: Buffer, parts: &mut [(usize, &mut [u8])]) -> Result<()> {
        let bytes: usize = parts.iter().map(|(_, part)| part.len()).sum();
        if bytes == 0 {
            return self.check();
        }
        let mut slot = self.readable.lock().map_err(failed)?;
        let readable = Self::at_least(&self.device, &mut slot, bytes, Usage::MAP_READ);
        self.submit(|encoder| {
            parts.iter().fold(0, |start, (offset, part)| {
                encoder.copy_buffer_to_buffer(
                    &self.buffers[&buffer].buffer,
                    *offset as u64,
                    readable,
                    start,
                    part.len() as u64,
                );
                start + part.len() as u64
            });
        })?;
        readable.map_async(wgpu::MapMode::Read, ..bytes as u64, drop);
        self.wait()?;
        let mapped = readable.get_mapped_range(..bytes as u64).map_err(failed)?;
        parts.iter_mut().fold(&mapped[..], |rest, (_, part)| {
            part.copy_from_slice(&rest[..part.len()]);
            &rest[part.len()..]
        });
        drop(mapped);
        readable.unmap();
        Ok(())
    }

    fn clear(&self, buffer: Buffer, offset: usize, bytes: usize) -> Result<()> {
        self.submit(|encoder| {
            encoder.clear_buffer(&self.buffers[&buffer].buffer, offset as u64, Some(bytes as u64))
        })
    }

    fn copy(&mut self, from: usize, to: usize, bytes: usize) -> Result<()> {
        let between =
            Self::at_least(&self.device, &mut self.between, bytes.max(4), Usage::COPY_SRC).clone();
        let state = &self.buffers[&Buffer::State].buffer;
        self.submit(|encoder| {
            encoder.copy_buffer_to_buffer(state, from as u64, &between, 0, bytes as u64);
            encoder.copy_buffer_to_buffer(&between, 0, state, to as u64, bytes as u64);
        })
    }

    fn compile(&self, kernel: &Kernel) -> Result<Code> {
        kernel.translate()
    }

    fn load(&mut self, kernels: &[(Code, Kernel)]) -> Result<()> {
        let pipelines: Vec<_> =
            kernels.par_iter().map(|(code, kernel)| self.pipeline(code, kernel)).collect();
        self.check().map(|()| self.pipelines.extend(pipelines))
    }

    fn run(&mut self, id: usize, commands: &[Command], shape: Shape, repeats: bool) -> Result<()> {
        let mut prepared = self.prepared.remove(&id).map_or_else(|| self.prepare(commands), Ok)?;
        let ready = prepared.ready.take().filter(|ready| ready.0 == shape);
        self.queue.submit([
            ready.map_or_else(|| self.encode(commands, &prepared, shape), |ready| ready.1)
        ]);
        prepared.ready = repeats.then(|| (shape, self.encode(commands, &prepared, shape)));
        self.prepared.insert(id, prepared);
        self.check()
    }
}
