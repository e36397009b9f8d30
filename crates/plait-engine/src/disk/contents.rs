//! Looking at and clearing a cache, without a model.

use std::{cmp::Reverse, collections::BTreeMap, fs, io, path::Path, time::SystemTime};

use super::{
    file,
    folder::{Folder, Stored},
    forest::Forest,
    name::{Kind, Name},
    within,
};
use crate::Result;

/// What a cache holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    /// The most recently used first.
    pub models: Vec<CachedModel>,
    /// The size of all of plait's files there, apart from kernels.
    pub bytes: u64,
    /// The size of the compiled GPU kernels.
    pub kernel_bytes: u64,
}

/// The states of one model under one set of options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachedModel {
    /// Where the model was, if that is still known.
    pub path: Option<String>,
    /// How many states can be resumed from.
    pub states: usize,
    /// The number of tokens in the longest.
    pub longest: usize,
    /// The size of their files.
    pub bytes: u64,
    /// When one was last saved or loaded.
    pub used: SystemTime,
}

/// Describes the cache in `parent`, which need not exist.
pub fn list(parent: &Path) -> Result<Contents> {
    within(parent, |folder| {
        Ok(describe(&folder, &folder.scan(|_| true)?, Folder::for_kernels(parent)?.bytes()?))
    })
}

/// Removes the files that plait wrote in `parent`, and describes them.
pub fn clear(parent: &Path) -> Result<Contents> {
    within(parent, |folder| -> io::Result<_> {
        let _lock = folder.exists()?.then(|| folder.lock()).transpose()?;
        let (files, kernels) = (folder.scan(|_| true)?, Folder::for_kernels(parent)?);
        let contents = describe(&folder, &files, kernels.bytes()?);
        if kernels.exists()? {
            fs::remove_dir_all(kernels.path())?;
        }
        files.iter().try_for_each(|file| folder.remove(&file.name)).map(|()| contents)
    })
}

fn describe(folder: &Folder, files: &[Stored], kernel_bytes: u64) -> Contents {
    let mut by_model = BTreeMap::<_, Vec<Stored>>::new();
    for file in files.iter().filter(|file| !file.name.partial) {
        by_model.entry(file.name.model).or_default().push(*file);
    }
    let models = by_model.into_iter().filter_map(|(model, files)| {
        let forest = Forest::new(&files);
        let states = || forest.nodes.iter().filter_map(|node| node.registers);
        let label = file::read_small(folder, &Name::new(Kind::Label, model, 0));
        Some(CachedModel {
            path: label.and_then(|label| String::from_utf8(label).ok()),
            states: states().count(),
            longest: states().map(|file| file.name.tokens().end).max()?,
            bytes: files.iter().map(|file| file.bytes).sum(),
            used: states().map(|file| file.used).max()?,
        })
    });
    let mut models: Vec<_> = models.collect();
    models.sort_by_key(|model| Reverse(model.used));
    Contents { models, bytes: files.iter().map(|file| file.bytes).sum(), kernel_bytes }
}
