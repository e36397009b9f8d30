//! Compiled kernels on disk.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use plait_plan::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::Device;
use crate::{
    GpuOptions,
    trace::{Code, Kernel},
};

/// What turns a recording into a binary. A fingerprint covers only the recording.
const TRANSLATOR: &[&str] = &[
    env!("CARGO_PKG_VERSION"),
    include_str!("../trace/control.rs"),
    include_str!("../trace/halves.rs"),
    include_str!("../trace/matrices.rs"),
    include_str!("../trace/memory.rs"),
    include_str!("../trace/numbers.rs"),
    include_str!("../trace/ptx.rs"),
    include_str!("../trace/translate.rs"),
    include_str!("cuda/compiler.rs"),
];

/// A file for each kernel: a checksum of the rest, the size of its shared memory, and its binary.
pub struct KernelCache {
    folder: Option<PathBuf>,
    salt: u128,
}

impl KernelCache {
    pub fn new(options: &GpuOptions) -> Self {
        let salt = xxh3_128((options.adapter.arithmetic() + &TRANSLATOR.concat()).as_bytes());
        Self { folder: options.kernel_cache.clone(), salt }
    }

    pub fn get(&self, kernel: &Kernel, device: &dyn Device) -> Result<Code> {
        let Some(folder) = &self.folder else { return device.compile(kernel) };
        let path =
            folder.join(format!("{}-{:032x}", kernel.name, kernel.fingerprint() ^ self.salt));
        if let Some(code) = read(&path) {
            return Ok(code);
        }
        let code = device.compile(kernel)?;
        // Without the file, the next start only takes as long as this one.
        let _ = write(folder, &path, &code);
        Ok(code)
    }
}

fn read(path: &Path) -> Option<Code> {
    let content = fs::read(path).ok()?;
    let (checksum, rest) = content.split_first_chunk()?;
    let (shared_bytes, bytes) = rest.split_first_chunk()?;
    let code =
        Code { bytes: bytes.to_vec(), shared_bytes: u32::from_le_bytes(*shared_bytes) as usize };
    (u64::from_le_bytes(*checksum) == xxh3_64(rest)).then_some(code)
}

fn write(folder: &Path, path: &Path, code: &Code) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let rest = [&(code.shared_bytes as u32).to_le_bytes()[..], &code.bytes].concat();
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[&xxh3_64(&rest).to_le_bytes()[..], &rest].concat())?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}
