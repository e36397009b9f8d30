//! Reading a chain of files into a state, a piece at a time.

use std::io::{self, BufRead, BufReader};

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

fn fill(reader: Reader, blocks: Vec<Block>, memory: &mut dyn Memory) -> io::Result<()> {
    let (found, expected) =
        (reader.left(), blocks.iter().map(|block| block.bytes as u64).sum::<u64>());
    if found != expected {
        let problem = format!("a file has {found} bytes of state rather than {expected}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    let mut reader = BufReader::with_capacity(BUFFER_BYTES.min(found as usize), reader);
    for mut block in blocks {
        while block.bytes > 0 {
            let buffer = reader.fill_buf()?;
            let count = buffer.len().min(block.bytes);
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            memory.write(block.part(0..count), &buffer[..count]);
            reader.consume(count);
            block = block.part(count..block.bytes);
        }
    }
    reader.into_inner().verify()
}
