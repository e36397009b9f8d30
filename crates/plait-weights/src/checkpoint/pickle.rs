//! The part of Python's pickle format that state dicts use, read as data. A call is recorded, never
//! made. Objects refer to each other by index, so no nesting or cycle leads to recursion.

use std::collections::HashMap;

use super::reader::{Reader, text};

/// An index into [`Pickle::objects`].
pub type Id = usize;

pub enum Object<'a> {
    /// `None`, a flag or a float: nothing that a tensor's layout depends on.
    Unused,
    Integer(i64),
    Text(&'a str),
    /// The name of a class or function.
    Global(&'a str),
    /// A tuple or list, or a dict as alternating keys and values.
    Items(Vec<Id>),
    /// A function's name and its tuple of arguments.
    Call(&'a str, Id),
}

#[derive(Default)]
pub struct Pickle<'a> {
    pub objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Pickle<'a> {
    /// Reads the objects, and says which one is the whole.
    pub fn parse(bytes: &'a [u8]) -> Result<(Pickle<'a>, Id), String> {
        let (mut pickle, mut reader) = (Pickle::default(), Reader { bytes, position: 0 });
        loop {
            match reader.word()? {
                [b'.'] => return pickle.pop().map(|root| (pickle, root)),
                [opcode] => pickle.step(opcode, &mut reader)?,
            }
        }
    }

    fn step(&mut self, opcode: u8, reader: &mut Reader<'a>) -> Result<(), String> {
        match opcode {
            0x80 => drop(reader.take(1)?), // PROTO
            0x95 => drop(reader.take(8)?), // FRAME
            b'(' => self.marks.push(self.stack.len()),
            b'Q' => {} // BINPERSID: the tuple that describes a storage stands for it
            b'b' => drop(self.pop()?), // BUILD: attributes hold no weights
            b'q' => self.remember(unsigned::<1>(reader)?)?,
            b'r' => self.remember(unsigned::<4>(reader)?)?,
            0x94 => self.remember(self.memo.len())?,
            b'h' => self.recall(unsigned::<1>(reader)?)?,
            b'j' => self.recall(unsigned::<4>(reader)?)?,
            b'a' => self.append(Some(1))?,
            b's' => self.append(Some(2))?,
            b'e' | b'u' => self.append(None)?,
            _ => {
                let object = self.object(opcode, reader)?;
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
        Ok(())
    }

    fn object(&mut self, opcode: u8, reader: &mut Reader<'a>) -> Result<Object<'a>, String> {
        Ok(match opcode {
            b'N' | 0x88 | 0x89 => Object::Unused,
            b'G' => reader.take(8).map(|_| Object::Unused)?,
            b'K' => Object::Integer(unsigned::<1>(reader)? as i64),
            b'M' => Object::Integer(unsigned::<2>(reader)? as i64),
            b'J' => Object::Integer(i32::from_le_bytes(reader.word()?).into()),
            0x8a => long(sized::<1>(reader)?),
            0x8c => Object::Text(text(sized::<1>(reader)?)?),
            b'X' => Object::Text(text(sized::<4>(reader)?)?),
            b')' | b']' | b'}' => Object::Items(Vec::new()),
            b't' => Object::Items(self.take(None)?),
            0x85..=0x87 => Object::Items(self.take(Some(usize::from(opcode - 0x84)))?),
            b'c' => global(line(reader)?, line(reader)?)?,
            0x93 => match self.pop_pair()?.map(|id| &self.objects[id]) {
                [Object::Text(module), Object::Text(name)] => global(module, name)?,
                _ => return Err(malformed()),
            },
            b'R' => {
                let [function, arguments] = self.pop_pair()?;
                match self.objects[function] {
                    Object::Global("OrderedDict") => Object::Items(Vec::new()),
                    Object::Global(name) => Object::Call(name, arguments),
                    _ => return Err(malformed()),
                }
            }
            _ => return Err(format!("opcode {opcode:#04x} has no place in a plain state dict")),
        })
    }

    fn pop(&mut self) -> Result<Id, String> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_pair(&mut self) -> Result<[Id; 2], String> {
        let second = self.pop()?;
        Ok([self.pop()?, second])
    }

    /// The top `count` objects, or those above the last mark.
    fn take(&mut self, count: Option<usize>) -> Result<Vec<Id>, String> {
        let start = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
        };
        Ok(self.stack.split_off(start.ok_or_else(malformed)?))
    }

    fn append(&mut self, count: Option<usize>) -> Result<(), String> {
        let new = self.take(count)?;
        let Some(Object::Items(items)) = self.stack.last().map(|&id| &mut self.objects[id]) else {
            return Err(malformed());
        };
        items.extend(new);
        Ok(())
    }

    fn remember(&mut self, key: usize) -> Result<(), String> {
        self.memo.insert(key, *self.stack.last().ok_or_else(malformed)?);
        Ok(())
    }

    fn recall(&mut self, key: usize) -> Result<(), String> {
        self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
        Ok(())
    }
}

fn malformed() -> String {
    "its objects do not fit together".to_owned()
}

fn global<'a>(module: &str, name: &'a str) -> Result<Object<'a>, String> {
    match module {
        "collections" | "torch" | "torch._utils" | "torch.storage" => Ok(Object::Global(name)),
        _ => Err(format!("it refers to {module}.{name}; only plain state dicts are read")),
    }
}

fn unsigned<const N: usize>(reader: &mut Reader) -> Result<usize, String> {
    Ok(reader.take(N)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

/// Bytes after an `N`-byte length.
fn sized<'a, const N: usize>(reader: &mut Reader<'a>) -> Result<&'a [u8], String> {
    let len = unsigned::<N>(reader)?;
    reader.take(len)
}

/// A two's complement integer of any width. One beyond 64 bits is no size.
fn long<'a>(bytes: &[u8]) -> Object<'a> {
    let sign = bytes.last().map_or(0, |&byte| i64::from(byte as i8 >> 7));
    let value = bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i64::from(byte));
    if bytes.len() <= 8 { Object::Integer(value) } else { Object::Unused }
}

fn line<'a>(reader: &mut Reader<'a>) -> Result<&'a str, String> {
    let len = reader.bytes[reader.position..].iter().take_while(|&&byte| byte != b'\n').count();
    text(&reader.take(len + 1)?[..len])
}
