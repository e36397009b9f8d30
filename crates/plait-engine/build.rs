//! Hashes the sources that decide a state's bits, so that no build loads another's saved state.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::Path,
};

const CRATES: [&str; 5] = ["plait-cpu", "plait-gpu", "plait-models", "plait-plan", "plait-weights"];

fn add(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if !path.is_dir() {
        return fs::read(path).map(|content| content.hash(hasher));
    }
    let paths = path.read_dir()?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    // Editors keep their locks and backups in hidden files.
    paths.retain(|path| !path.file_name().is_some_and(|n| n.as_encoded_bytes().starts_with(b".")));
    paths.sort();
    paths.iter().try_for_each(|path| add(path, hasher))
}

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    // Published crates are not side by side, but their version settles their sources.
    (env!("CARGO_PKG_VERSION"), env::var_os("TARGET")).hash(&mut hasher);
    println!("cargo::rerun-if-changed=build.rs");
    for name in CRATES {
        let sources = Path::new("..").join(name).join("src");
        if sources.is_dir() {
            println!("cargo::rerun-if-changed={}", sources.display());
            add(&sources, &mut hasher)?;
        }
    }
    println!("cargo::rustc-env=PLAIT_KERNEL_VERSION={:016x}", hasher.finish());
    Ok(())
}
