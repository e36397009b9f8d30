//! GGUF files, alone or split into shards.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::Checkpoint;
use super::metadata::{ARRAY, Array, Scalar};
use super::reader::Reader;
use super::shards::{Split, file_name};
use crate::bytes::Bytes;
use crate::tensor::{Element, count};
use crate::{Error, Format, Result, Tensor};

/// Loads `file`, or all the shards if it is one.
pub fn load(checkpoint: &mut Checkpoint, file: &Path, bytes: Bytes) -> Result<()> {
    let opened = Gguf::parse(file, bytes)?;
    let count = opened.number("split.count").unwrap_or(1);
    if count <= 1 {
        return opened.add_to(checkpoint, true);
    }
    let Some(split) = Split::parse(file_name(file)).filter(|split| split.count == count) else {
        let problem = format!("this is one of {count} shards, so its name must end like");
        return Err(Error::file(file, format!("{problem} -00001-of-{count:05}.gguf")));
    };
    for (index, name) in split.names().enumerate() {
        let (path, place) = (file.with_file_name(name), format!("shard {} of {count}", index + 1));
        if !path.exists() {
            return Err(Error::file(&path, format!("{place} is missing")));
        }
        let shard = Gguf::parse(&path, Bytes::map(&path)?)?;
        if (shard.number("split.no"), shard.number("split.count")) != (Some(index), Some(count)) {
            return Err(Error::file(&path, format!("its header does not say that it is {place}")));
        }
        shard.add_to(checkpoint, index == 0)?;
    }
    match (opened.number("split.tensors.count"), checkpoint.tensors.len()) {
        (Some(expected), found) if expected != found => {
            Err(Error::file(file, format!("the shards hold {found} tensors, not {expected}")))
        }
        _ => Ok(()),
    }
}

struct Gguf {
    bytes: Bytes,
    values: Map<String, Value>,
    arrays: BTreeMap<String, Array>,
    tensors: Vec<Tensor>,
}

impl Gguf {
    fn parse(path: &Path, bytes: Bytes) -> Result<Gguf> {
        let mut gguf = Gguf { bytes, values: Map::new(), arrays: BTreeMap::new(), tensors: vec![] };
        gguf.read_header(&path.into()).map_err(|problem| Error::file(path, problem))?;
        Ok(gguf)
    }

    fn number(&self, key: &str) -> Option<usize> {
        self.values.get(key)?.as_u64()?.try_into().ok()
    }

    /// Only the first shard carries the model's metadata.
    fn add_to(self, checkpoint: &mut Checkpoint, first: bool) -> Result<()> {
        if first {
            (checkpoint.config, checkpoint.arrays) = (self.values.into(), self.arrays);
        }
        checkpoint.add(&self.bytes, self.tensors)
    }

    fn read_header(&mut self, file: &Arc<Path>) -> Result<(), String> {
        let bytes = self.bytes.clone();
        let mut reader = Reader { bytes: &bytes, position: 0 };
        if reader.u32()?.to_le_bytes() != *b"GGUF" {
            return Err("this is not a GGUF file".to_owned());
        }
        match reader.u32()? {
            2 | 3 => {}
            0x0200_0000 | 0x0300_0000 => return Err("big-endian GGUF is not supported".to_owned()),
            version => return Err(format!("GGUF version {version} is not supported; 2 and 3 are")),
        }
        let tensor_count = reader.count("tensors", 24)?;
        for _ in 0..reader.count("metadata entries", 13)? {
            let key = reader.string()?;
            self.read_value(key, &mut reader).map_err(|problem| format!("{key}: {problem}"))?;
        }
        let entries = (0..tensor_count).map(|_| Entry::read(&mut reader));
        let mut entries = entries.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(|entry| entry.offset);

        let alignment = match self.values.get("general.alignment") {
            None => 32,
            Some(value) => (self.number("general.alignment").filter(|n| n.is_power_of_two()))
                .ok_or_else(|| format!("general.alignment is {value}, not a power of two"))?,
        };
        let (data_start, size) = (reader.position.next_multiple_of(alignment), bytes.len());
        let mut used = 0;
        for Entry { name, shape, element, offset, len } in entries {
            if !offset.is_multiple_of(alignment) {
                return Err(format!("tensor {name} is at {offset}, not a multiple of {alignment}"));
            }
            if offset < used {
                return Err(format!("tensor {name} at {offset} overlaps one that ends at {used}"));
            }
            let start = data_start.saturating_add(offset);
            let bytes = bytes.part(start, len).ok_or_else(|| {
                let end = start.saturating_add(len);
                format!("cut off: tensor {name} ends at byte {end} and the file has {size}")
            })?;
            used = offset + len;
            self.tensors.push(Tensor { file: file.clone(), name, shape, element, bytes });
        }
        Ok(())
    }

    fn read_value(&mut self, key: &str, reader: &mut Reader) -> Result<(), String> {
        if self.values.contains_key(key) || self.arrays.contains_key(key) {
            return Err("the key appears twice".to_owned());
        }
        let kind = reader.u32()?;
        if kind != ARRAY {
            self.values.insert(key.to_owned(), reader.scalar(kind)?.json());
            return Ok(());
        }
        // Settings per layer belong in the config; lists with an item per token stay in the file.
        let array = reader.array(&self.bytes)?;
        if array.len <= if key.starts_with("tokenizer.") { 16 } else { 4096 } {
            let items = array.items().map(|item| item.map(Scalar::json));
            self.values.insert(key.to_owned(), items.collect::<Result<_, _>>()?);
        }
        self.arrays.insert(key.to_owned(), array);
        Ok(())
    }
}

/// What the header says of one tensor.
struct Entry {
    name: String,
    shape: Vec<usize>,
    element: Element,
    offset: usize,
    len: usize,
}

impl Entry {
    fn read(reader: &mut Reader) -> Result<Entry, String> {
        let (name, rank) = (reader.string()?.to_owned(), reader.u32()?);
        if rank > 4 {
            return Err(format!("tensor {name} has {rank} dimensions; GGUF allows 4"));
        }
        let mut shape = (0..rank).map(|_| reader.size()).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        let (element, offset) = (element(reader.u32()?), reader.size()?);
        let count = count(&shape).ok_or_else(|| format!("tensor {name} has shape {shape:?}"))?;
        let len = match element {
            Element::Weights(format) => {
                let (columns, block) = (*shape.last().unwrap_or(&1), format.block_len());
                if !columns.is_multiple_of(block) {
                    return Err(format!(
                        "tensor {name} has {columns} columns, but {format} comes in blocks of {block}"
                    ));
                }
                format.bytes_for(count)
            }
            Element::I8 => count,
            Element::I32 => 4 * count,
            Element::I64 => 8 * count,
            _ => 0,
        };
        Ok(Entry { name, shape, element, offset, len })
    }
}

fn element(id: u32) -> Element {
    let other = |name: &str| Element::Other(name.to_owned());
    Element::Weights(match id {
        0 => Format::F32,
        1 => Format::F16,
        2 => Format::Q4_0,
        3 => Format::Q4_1,
        6 => Format::Q5_0,
        7 => Format::Q5_1,
        8 => Format::Q8_0,
        10 => Format::Q2K,
        11 => Format::Q3K,
        12 => Format::Q4K,
        13 => Format::Q5K,
        14 => Format::Q6K,
        16 => Format::Iq2Xxs,
        17 => Format::Iq2Xs,
        18 => Format::Iq3Xxs,
        19 => Format::Iq1S,
        20 => Format::Iq4Nl,
        21 => Format::Iq3S,
        22 => Format::Iq2S,
        23 => Format::Iq4Xs,
        29 => Format::Iq1M,
        30 => Format::BF16,
        39 => Format::Mxfp4,
        24 => return Element::I8,
        26 => return Element::I32,
        27 => return Element::I64,
        34 => return other("TQ1_0"),
        35 => return other("TQ2_0"),
        40 => return other("NVFP4"),
        _ => return other(&format!("GGUF type {id}")),
    })
}
