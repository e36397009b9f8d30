//! NVIDIA's devices, through their driver. A pass that repeats is one graph launch.

mod compiler;
mod library;
mod survey;

use std::{
    collections::HashMap,
    ffi::{CString, c_void},
    mem,
    ops::{Deref, DerefMut},
    ptr, slice,
    sync::Arc,
};

use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use library::Library;
use plait_plan::{Error, Result};
pub use survey::survey;

use super::{Command, Device, HostBuffer, Launch, Target, Traits, out_of_memory};
use crate::{
    tables::Shape,
    trace::{Buffer, Code, Kernel},
};

pub type Handle = Arc<CudaContext>;

/// Drafts come in many shapes, so their graphs are dropped now and then.
const MOST_GRAPHS: usize = 256;

fn describe(error: DriverError) -> String {
    error
        .error_string()
        .map_or_else(|_| format!("{:?}", error.0), |text| text.to_string_lossy().into())
}

fn failure(error: DriverError) -> Error {
    Error::Device(format!("the GPU failed: {}", describe(error)))
}

/// Something of the driver's, and the call that releases it.
struct Owned<T: Copy>(T, unsafe fn(T) -> Result<(), DriverError>);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it is released once, with the call for its kind. The driver waits for its users.
        let _ = unsafe { self.1(self.0) };
    }
}

struct Function {
    entry: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
    _module: Owned<sys::CUmodule>,
}

pub struct Cuda {
    graphs: HashMap<(usize, Shape), Owned<sys::CUgraphExec>>,
    functions: Vec<Function>,
    buffers: HashMap<Buffer, (Owned<u64>, usize)>,
    library: Option<(Library, Owned<u64>)>,
    stream: Arc<CudaStream>,
    target: Target,
}

// SAFETY: the driver's handles may be used from any thread, and each method binds the context first.
unsafe impl Send for Cuda {}
// SAFETY: methods that take `&self` only copy handles, and the driver may be called concurrently.
unsafe impl Sync for Cuda {}

impl Cuda {
    pub fn new(context: &Handle, traits: Traits) -> Result<Self> {
        let (graphs, buffers, stream) =
            (HashMap::new(), HashMap::new(), context.new_stream().map_err(failure)?);
        Ok(Self {
            graphs,
            functions: Vec::new(),
            buffers,
            library: None,
            stream,
            target: traits.target,
        })
    }

    /// The stream, with its context made this thread's.
    fn bind(&self) -> Result<sys::CUstream> {
        self.stream.context().bind_to_thread().map_err(failure).map(|()| self.stream.cu_stream())
    }

    fn reserve(&self, buffer: Buffer, bytes: usize) -> Result<Owned<u64>> {
        // SAFETY: a context is bound, and the memory is never read before it is written.
        match unsafe { result::malloc_sync(bytes.max(1)) } {
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(out_of_memory(buffer, bytes, self.buffers.values().map(|own| own.1).sum()))
            }
            pointer => Ok(Owned(pointer.map_err(failure)?, result::free_sync)),
        }
    }

    fn place(&self, buffer: Buffer, offset: usize, bytes: usize) -> u64 {
        let (start, size) = &self.buffers[&buffer];
        assert!(offset + bytes <= *size, "{bytes} bytes at {offset} are outside {buffer:?}");
        start.0 + offset as u64
    }

    fn launch(&self, launch: &Launch, shape: Shape, overlaps: bool) -> Result<(), DriverError> {
        let (function, [x, y, z]) =
            (&self.functions[launch.kernel], (launch.grid)(shape).map(|side| side as u32));
        let mut views: Vec<u64> = launch.views.iter().map(|&view| self.place(view, 0, 0)).collect();
        // CubeCL puts the lengths of the views after the parameters, though no kernel reads them.
        let mut info = launch.parameters.clone();
        info.resize(info.len() + 4 * views.len() + 4, 0);
        let pointers = views.iter_mut().map(|view| ptr::from_mut(view).cast());
        let mut arguments: Vec<*mut c_void> = pointers.chain([info.as_mut_ptr().cast()]).collect();
        // SAFETY: zeros are a valid attribute, and the arguments are those that the kernel was
        // recorded with. The graph that it was recorded from keeps its accesses within the buffers.
        unsafe {
            let mut attribute: sys::CUlaunchAttribute = mem::zeroed();
            attribute.id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = 1;
            let configuration = sys::CUlaunchConfig {
                gridDimX: x,
                gridDimY: y,
                gridDimZ: z,
                blockDimX: function.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: function.shared_bytes,
                hStream: self.stream.cu_stream(),
                attrs: &mut attribute,
                numAttrs: overlaps.into(),
            };
            sys::cuLaunchKernelEx(
                &configuration,
                function.entry,
                arguments.as_mut_ptr(),
                ptr::null_mut(),
            )
            .result()
        }
    }

    fn issue(&mut self, commands: &[Command], shape: Shape, overlaps: bool) -> Result<()> {
        let failed = |error| Error::Device(format!("cuBLASLt failed: {error}"));
        for (index, command) in commands.iter().enumerate() {
            match command {
                // The first reads the tables and the state without waiting.
                Command::Launch(launch) => {
                    self.launch(launch, shape, overlaps && index > 0).map_err(failure)?
                }
                Command::Library(product) => {
                    let (work, stream) = (self.place(Buffer::Work, 0, 0), self.stream.cu_stream());
                    let (library, workspace) = match self.library.take() {
                        Some(ready) => ready,
                        None => (
                            Library::new().map_err(failed)?,
                            self.reserve(Buffer::Work, library::WORKSPACE_BYTES)?,
                        ),
                    };
                    let (library, workspace) = self.library.insert((library, workspace));
                    // SAFETY: the graph laid the product out in the work, for at least these rows.
                    unsafe { library.multiply(product, shape.rows, [work, workspace.0], stream) }
                        .map_err(failed)?;
                }
            }
        }
        Ok(())
    }

    fn capture(&mut self, commands: &[Command], shape: Shape) -> Result<Owned<sys::CUgraphExec>> {
        self.stream
            .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            .map_err(failure)?;
        let issued = self.issue(commands, shape, self.target.overlaps_kernels());
        // SAFETY: the stream is capturing, and the graph is alive while it is instantiated.
        unsafe {
            let graph = result::stream::end_capture(self.stream.cu_stream()).map_err(failure);
            let (graph, mut ready) =
                (graph.map(|graph| Owned(graph, result::graph::destroy)), ptr::null_mut());
            sys::cuGraphInstantiateWithFlags(&mut ready, issued.and(graph)?.0, 0)
                .result()
                .map_err(failure)?;
            Ok(Owned(ready, result::graph::exec_destroy))
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
    }
}

/// Zeroed host memory that the driver keeps in place.
struct Pinned(
    Owned<*mut c_void>,
    usize,
    #[allow(dead_code, reason = "keeps the context alive")] Handle,
);

// SAFETY: it owns its memory, which any thread may use and free.
unsafe impl Send for Pinned {}

impl Deref for Pinned {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: it owns this many initialised floats, and transfers end before they return.
        unsafe { slice::from_raw_parts(self.0.0.cast(), self.1) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as above, and `&mut self` rules out any other borrow.
        unsafe { slice::from_raw_parts_mut(self.0.0.cast(), self.1) }
    }
}

impl Device for Cuda {
    fn allocate(&mut self, buffer: Buffer, bytes: usize) -> Result<()> {
        self.stream.synchronize().map_err(failure)?;
        self.graphs.clear();
        let memory = self.reserve(buffer, bytes)?;
        self.buffers.insert(buffer, (memory, bytes));
        Ok(())
    }

    fn host_buffer(&self, len: usize) -> Result<HostBuffer> {
        self.bind()?;
        // SAFETY: a context is bound, and just the new memory is zeroed.
        unsafe {
            let memory =
                Owned(result::malloc_host(4 * len, 0).map_err(failure)?, result::free_host);
            memory.0.cast::<f32>().write_bytes(0, len);
            Ok(Box::new(Pinned(memory, len, Arc::clone(self.stream.context()))))
        }
    }

    fn write(&self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let (stream, place) = (self.bind()?, self.place(buffer, offset, bytes.len()));
        // SAFETY: the place is checked. The driver has copied pageable memory when this returns.
        unsafe { result::memcpy_htod_async(place, bytes, stream) }.map_err(failure)
    }

    fn read(&self, buffer: Buffer, parts: &mut [(usize, &mut [u8])]) -> Result<()> {
        let stream = self.bind()?;
        let started = parts.iter_mut().try_for_each(|(offset, part)| {
            // SAFETY: the place is checked, and the part stays borrowed until the stream is done.
            unsafe {
                result::memcpy_dtoh_async(part, self.place(buffer, *offset, part.len()), stream)
            }
        });
        self.stream.synchronize().and(started).map_err(failure)
    }

    fn clear(&self, buffer: Buffer, offset: usize, bytes: usize) -> Result<()> {
        // SAFETY: the place is checked.
        unsafe {
            result::memset_d8_async(self.place(buffer, offset, bytes), 0, bytes, self.bind()?)
        }
        .map_err(failure)
    }

    fn copy(&mut self, from: usize, to: usize, bytes: usize) -> Result<()> {
        let [from, to] = [from, to].map(|offset| self.place(Buffer::State, offset, bytes));
        // SAFETY: both places are checked.
        unsafe { result::memcpy_dtod_async(to, from, bytes, self.bind()?) }.map_err(failure)
    }

    fn compile(&self, kernel: &Kernel) -> Result<Code> {
        let (code, Target::Cuda { generation }) = (kernel.translate()?, self.target) else {
            unreachable!("this is a CUDA device")
        };
        let failed =
            |log| Error::Device(format!("NVRTC did not compile the {} kernel: {log}", kernel.name));
        Ok(Code { bytes: compiler::compile(code.bytes, generation).map_err(failed)?, ..code })
    }

    fn load(&mut self, kernels: &[(Code, Kernel)]) -> Result<()> {
        use sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as SHARED;
        self.bind()?;
        let load = |(code, kernel): &(Code, Kernel)| {
            let name = CString::new(kernel.name).expect("names are plain words");
            // SAFETY: the binary is NVRTC's, or a copy whose checksum holds.
            unsafe {
                let module = Owned(
                    result::module::load_data(code.bytes.as_ptr().cast())?,
                    result::module::unload,
                );
                let entry = result::module::get_function(module.0, name)?;
                result::function::set_function_attribute(entry, SHARED, code.shared_bytes as i32)?;
                Ok(Function {
                    entry,
                    threads: kernel.threads as u32,
                    shared_bytes: code.shared_bytes as u32,
                    _module: module,
                })
            }
        };
        self.functions
            .extend(kernels.iter().map(load).collect::<Result<Vec<_>, _>>().map_err(failure)?);
        Ok(())
    }

    fn run(&mut self, id: usize, commands: &[Command], shape: Shape, repeats: bool) -> Result<()> {
        let stream = self.bind()?;
        if !repeats {
            return self.issue(commands, shape, false);
        }
        if !self.graphs.contains_key(&(id, shape)) {
            if self.graphs.len() >= MOST_GRAPHS {
                self.graphs.retain(|key, _| key.1 == shape);
            }
            // A capture fails if any other thread waits for the whole device meanwhile. Launches one
            // by one give the same result, or else the real error.
            let Ok(graph) = self.capture(commands, shape) else {
                return self.issue(commands, shape, false);
            };
            self.graphs.insert((id, shape), graph);
        }
        // SAFETY: graphs are dropped whenever a buffer that they point into is.
        unsafe { result::graph::launch(self.graphs[&(id, shape)].0, stream) }.map_err(failure)
    }
}
