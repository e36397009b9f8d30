//! Safetensors files, alone or as the shards of an index.

use std::path::Path;
use std::sync::Arc;

use ::safetensors::tensor::{Dtype, Metadata};

use super::Checkpoint;
use super::shards::{INDEX, Index, file_name};
use crate::bytes::Bytes;
use crate::tensor::{Element, count};
use crate::{Error, Format, Result, Tensor};

/// The format's own limit on a header.
const MAX_HEADER: usize = 100_000_000;

/// Loads `file`, or all the shards if it is the folder's index or is named there.
pub fn load(checkpoint: &mut Checkpoint, file: &Path) -> Result<()> {
    let (index_path, name) = (checkpoint.folder.join(INDEX), file_name(file));
    let index = index_path.exists().then(|| Index::read(&index_path)).transpose()?;
    let Some(index) = index.filter(|index| name == INDEX || index.shards().contains(name)) else {
        return load_file(checkpoint, file);
    };
    for shard in index.shards() {
        load_file(checkpoint, &checkpoint.folder.join(shard))?;
    }
    Ok(())
}

fn load_file(checkpoint: &mut Checkpoint, path: &Path) -> Result<()> {
    let bytes = Bytes::map(path)?;
    let tensors = parse(&path.into(), &bytes).map_err(|problem| Error::file(path, problem))?;
    checkpoint.add(&bytes, tensors)
}

fn parse(file: &Arc<Path>, bytes: &Bytes) -> Result<Vec<Tensor>, String> {
    let size = bytes.len();
    let Some((header_len, rest @ [b'{' | b' ', ..])) = bytes.split_first_chunk() else {
        return Err(format!("these {size} bytes do not start with a safetensors header"));
    };
    let header_len = usize::try_from(u64::from_le_bytes(*header_len)).unwrap_or(usize::MAX);
    if header_len > MAX_HEADER {
        return Err(format!("the header claims {header_len} bytes; the limit is {MAX_HEADER}"));
    }
    let Some((header, data)) = rest.split_at_checked(header_len) else {
        return Err(format!(
            "cut off: the header takes {header_len} bytes and the file has {size}"
        ));
    };
    // Deserialising checks that the tensors tile the data and agree with their shapes.
    let header: Metadata = serde_json::from_slice(header)
        .map_err(|error| format!("bad safetensors header: {error}"))?;
    let data_start = size - data.len();
    let expected = header.data_len().saturating_add(data_start);
    if expected != size {
        let verdict = if expected > size { "cut off" } else { "too long" };
        return Err(format!(
            "{verdict}: the header describes {expected} bytes and the file has {size}"
        ));
    }
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let bytes = bytes.part(data_start + start, end - start).expect("the sizes agree");
        let element = match count(&info.shape) {
            Some(_) => element(info.dtype),
            None => Element::Empty,
        };
        Tensor { file: file.clone(), name, shape: info.shape.clone(), element, bytes }
    });
    Ok(tensors.collect())
}

fn element(dtype: Dtype) -> Element {
    match dtype {
        Dtype::F32 => Element::Weights(Format::F32),
        Dtype::F16 => Element::Weights(Format::F16),
        Dtype::BF16 => Element::Weights(Format::BF16),
        Dtype::I8 => Element::I8,
        Dtype::U8 => Element::U8,
        Dtype::I32 => Element::I32,
        Dtype::I64 => Element::I64,
        Dtype::F4 => Element::E2m1,
        Dtype::F8_E4M3 => Element::E4m3,
        Dtype::F8_E8M0 => Element::E8m0,
        other => Element::Other(other.to_string()),
    }
}
