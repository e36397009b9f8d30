//! State dicts from `torch.save`: a zip of raw storages and a pickle that says how to view them.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use rawzip::{CompressionMethod, ZipArchive};

use super::Checkpoint;
use super::pickle::{Id, Object, Pickle};
use super::reader::text;
use crate::bytes::Bytes;
use crate::tensor::{Element, count};
use crate::{Error, Format, Result, Tensor};

/// Room for about 100,000 tensors.
const MAX_PICKLE: usize = 16 << 20;
const MAX_RANK: usize = 8;

pub fn load(checkpoint: &mut Checkpoint, path: &Path, bytes: &Bytes) -> Result<()> {
    let tensors = parse(&path.into(), bytes).map_err(|problem| Error::file(path, problem))?;
    checkpoint.add(bytes, tensors)
}

fn parse(file: &Arc<Path>, bytes: &Bytes) -> Result<Vec<Tensor>, String> {
    let members = members(bytes)?;
    if members.get("byteorder").is_some_and(|order| **order != *b"little") {
        return Err("big-endian .pth files are not supported".to_owned());
    }
    let pickle =
        members.get("data.pkl").ok_or("this zip has no data.pkl, so it is no .pth file")?;
    if pickle.len() > MAX_PICKLE {
        return Err(format!("data.pkl has {} bytes; the limit is {MAX_PICKLE}", pickle.len()));
    }
    let (pickle, root) = Pickle::parse(pickle).map_err(|problem| format!("data.pkl: {problem}"))?;
    let (mut tensors, mut names, mut copy_budget) = (Vec::new(), BTreeSet::new(), bytes.len());
    for &[key, value] in pickle.items(root).unwrap_or_default().as_chunks().0 {
        let (Object::Text(name), Object::Call(..)) = (&pickle.objects[key], &pickle.objects[value])
        else {
            continue;
        };
        let refuse = |problem: &str| format!("tensor {name} {problem}");
        if !names.insert(name) {
            return Err(refuse("appears twice"));
        }
        let view = pickle.view(value).ok_or_else(|| refuse("is not a plain, dense tensor"))?;
        let storage = members.get(&*format!("data/{}", view.storage));
        let storage = storage.ok_or_else(|| refuse("has no storage in the file"))?;
        let (element, bytes) = match (element(view.class), count(&view.shape)) {
            (Some((element, width)), Some(count)) => {
                let bytes = view.read(storage, count, width, &mut copy_budget);
                (element, bytes.map_err(|problem| refuse(&problem))?)
            }
            (None, _) => (Element::Other(format!("torch.{:.40}", view.class)), Vec::new().into()),
            (_, None) => (Element::Empty, Vec::new().into()),
        };
        let name = name.to_string();
        tensors.push(Tensor { file: file.clone(), name, shape: view.shape, element, bytes });
    }
    if tensors.is_empty() {
        return Err("this is not a state dict: it has no named tensors at its top level".to_owned());
    }
    Ok(tensors)
}

/// The archive's files, by their names within its one folder.
fn members(bytes: &Bytes) -> Result<HashMap<String, Bytes>, String> {
    let damaged = |error| format!("a cut-off or damaged zip of {} bytes: {error}", bytes.len());
    let archive = ZipArchive::from_slice(&bytes[..]).map_err(damaged)?;
    let mut members = HashMap::new();
    for entry in archive.entries() {
        let entry = entry.map_err(damaged)?;
        let path = entry.file_path();
        let Some((_, name)) = text(path.as_ref())?.split_once('/') else { continue };
        if entry.compression_method() != CompressionMethod::STORE {
            return Err(format!(
                "{name} is compressed, unlike what torch.save writes for a state dict"
            ));
        }
        let (start, end) =
            archive.get_entry(entry.wayfinder()).map_err(damaged)?.compressed_data_range();
        let member = bytes.part(start as usize, (end - start) as usize);
        members.insert(name.to_owned(), member.ok_or_else(|| format!("{name} is cut off"))?);
    }
    Ok(members)
}

/// A tensor as a strided window on a storage. Sizes are in elements.
struct View<'a> {
    class: &'a str,
    storage: &'a str,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl View<'_> {
    /// The elements in row order: still mapped if they lie that way, and otherwise copied.
    fn read(
        &self,
        storage: &Bytes,
        count: usize,
        width: usize,
        copy_budget: &mut usize,
    ) -> Result<Bytes, String> {
        let axes = || self.shape.iter().zip(&self.strides).rev();
        let reach = axes().map(|(len, stride)| (len - 1).saturating_mul(*stride));
        let reach = reach.fold(1, usize::saturating_add).saturating_mul(width);
        let start = self.offset.saturating_mul(width);
        let window = storage.part(start, reach).ok_or_else(|| {
            format!("needs {reach} bytes from byte {start} of a storage of {}", storage.len())
        })?;
        let dense = |run, (&len, &stride)| (len == 1 || stride == run).then(|| run * len);
        if axes().try_fold(1, dense).is_some() {
            return Ok(window);
        }
        *copy_budget = (copy_budget.checked_sub(count * width)).ok_or_else(|| {
            format!("would expand to {} bytes, beyond the file's size", count * width)
        })?;
        let mut copy = Vec::with_capacity(count * width);
        for index in 0..count {
            let step = |(rest, at), (len, stride)| (rest / len, at + rest % len * stride);
            let (_, at): (usize, usize) = axes().fold((index, 0), step);
            copy.extend_from_slice(&window[at * width..][..width]);
        }
        Ok(copy.into())
    }
}

impl<'a> Pickle<'a> {
    fn items(&self, id: Id) -> Option<&[Id]> {
        if let Object::Items(items) = &self.objects[id] { Some(items) } else { None }
    }

    fn size(&self, id: Id) -> Option<usize> {
        if let Object::Integer(size) = self.objects[id] { size.try_into().ok() } else { None }
    }

    fn sizes(&self, id: Id) -> Option<Vec<usize>> {
        let items = self.items(id).filter(|items| items.len() <= MAX_RANK)?;
        items.iter().map(|&id| self.size(id)).collect()
    }

    fn view(&self, mut id: Id) -> Option<View<'a>> {
        if let Object::Call("_rebuild_parameter", arguments) = self.objects[id] {
            id = *self.items(arguments)?.first()?;
        }
        let Object::Call("_rebuild_tensor_v2" | "_rebuild_tensor_v3", arguments) = self.objects[id]
        else {
            return None;
        };
        let &[storage, offset, shape, strides] = self.items(arguments)?.first_chunk()?;
        let description = self.items(storage)?.first_chunk()?.map(|id| &self.objects[id]);
        let [_, &Object::Global(class), &Object::Text(storage)] = description else { return None };
        let (offset, shape, strides) =
            (self.size(offset)?, self.sizes(shape)?, self.sizes(strides)?);
        (shape.len() == strides.len()).then_some(View { class, storage, offset, shape, strides })
    }
}

/// The element of a storage class, and its size.
fn element(class: &str) -> Option<(Element, usize)> {
    Some(match class {
        "FloatStorage" => (Element::Weights(Format::F32), 4),
        "HalfStorage" => (Element::Weights(Format::F16), 2),
        "BFloat16Storage" => (Element::Weights(Format::BF16), 2),
        "IntStorage" => (Element::I32, 4),
        "LongStorage" => (Element::I64, 8),
        _ => return None,
    })
}
