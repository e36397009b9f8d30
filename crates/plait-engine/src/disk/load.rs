//! Reading a chain of files into a state, a piece at a time.

use std::io::{self, Read};

use plait_plan::{Block, Memory, Program, State};

use super::{
    file::Reader,
    folder::Folder,
    name::{Kind, Name},
};

/// Small enough to stay in the processor's cache between reading, hashing and copying.
const BUFFER_BYTES: usize = 256 << 10;

/// Adds one file to `state`, which is of no use after an error.
pub fn apply(
    folder: &Folder,
    name: &Name,
    state: &mut State,
    program: &mut dyn Program,
) -> io::Result<()> {
    let (layout, memory) = program.storage();
    let reader = Reader::open(folder, name)?;
    if name.kind == Kind::Registers {
        return fill(reader, vec![state.registers()], memory);
    }
    state.skip_to(name.tokens().end, layout, memory).map_err(io::Error::other)?;
    fill(reader, state.logged_since(name.tokens().start, layout).collect(), memory)
}

/// Whether the file is to blame, rather than, say, a lack of memory.
pub fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
}

/// Cuts blocks only at multiples of the buffer's size within the file, so that blocks of whole words
/// are written in whole words, as a GPU needs.
fn fill(mut reader: Reader, blocks: Vec<Block>, memory: &mut dyn Memory) -> io::Result<()> {
    let (found, expected) =
        (reader.left(), blocks.iter().map(|block| block.bytes as u64).sum::<u64>());
    if found != expected {
        let problem = format!("a file has {found} bytes of state rather than {expected}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    let (mut buffer, mut unwritten) = (vec![0; BUFFER_BYTES.min(found as usize)], 0..0);
    for mut block in blocks {
        while block.bytes > 0 {
            if unwritten.is_empty() {
                unwritten = 0..buffer.len().min(reader.left() as usize);
                reader.read_exact(&mut buffer[unwritten.clone()])?;
            }
            let count = unwritten.len().min(block.bytes);
            memory.write(block.part(0..count), &buffer[unwritten.start..][..count]);
            unwritten.start += count;
            block = block.part(count..block.bytes);
        }
    }
    reader.verify()
}
