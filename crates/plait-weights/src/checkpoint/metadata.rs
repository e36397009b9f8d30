//! The values in a GGUF header.

use serde_json::Value;

use super::reader::{Reader, text};
use crate::bytes::Bytes;

const STRING: u32 = 8;
pub const ARRAY: u32 = 9;

impl<'a> Reader<'a> {
    /// A count of things that each take at least `least_bytes` of what is left.
    pub fn count(&mut self, things: &str, least_bytes: usize) -> Result<usize, String> {
        let (count, left) = (self.size()?, self.bytes.len() - self.position);
        if count > left / least_bytes {
            return Err(format!("cut off or damaged: {count} {things} cannot fit in {left} bytes"));
        }
        Ok(count)
    }

    fn string_bytes(&mut self) -> Result<&'a [u8], String> {
        let len = self.size()?;
        self.take(len)
    }

    pub fn string(&mut self) -> Result<&'a str, String> {
        text(self.string_bytes()?)
    }

    pub fn scalar(&mut self, kind: u32) -> Result<Scalar<'a>, String> {
        use Scalar::{Bool, Float, Integer, Text};
        Ok(match kind {
            0 => Integer(u8::from_le_bytes(self.word()?).into()),
            1 => Integer(i8::from_le_bytes(self.word()?).into()),
            2 => Integer(u16::from_le_bytes(self.word()?).into()),
            3 => Integer(i16::from_le_bytes(self.word()?).into()),
            4 => Integer(self.u32()?.into()),
            5 => Integer(i32::from_le_bytes(self.word()?).into()),
            6 => Float(f32::from_le_bytes(self.word()?).into()),
            7 => Bool(self.word()? != [0]),
            STRING => Text(self.string()?),
            ARRAY => return Err("arrays of arrays are not supported".to_owned()),
            10 => Integer(u64::from_le_bytes(self.word()?).into()),
            11 => Integer(i64::from_le_bytes(self.word()?).into()),
            12 => Float(f64::from_le_bytes(self.word()?)),
            _ => return Err(format!("unknown value type {kind}")),
        })
    }

    /// Steps over an array in `file`, which this reader must be reading.
    pub fn array(&mut self, file: &Bytes) -> Result<Array, String> {
        let (kind, len) = (self.u32()?, self.count("array items", 1)?);
        let start = self.position;
        if kind == STRING {
            (0..len).try_for_each(|_| self.string_bytes().map(drop))?;
        } else if len > 0 {
            self.scalar(kind)?;
            self.take((self.position - start).saturating_mul(len - 1))?;
        }
        let bytes = file.part(start, self.position - start).expect("these bytes were just read");
        Ok(Array { kind, len, bytes })
    }
}

pub enum Scalar<'a> {
    Integer(i128),
    Float(f64),
    Bool(bool),
    Text(&'a str),
}

impl<'a> Scalar<'a> {
    pub fn text(self) -> Option<&'a str> {
        if let Scalar::Text(text) = self { Some(text) } else { None }
    }

    pub fn integer(self) -> Option<i64> {
        if let Scalar::Integer(integer) = self { integer.try_into().ok() } else { None }
    }

    pub fn float(self) -> Option<f32> {
        if let Scalar::Float(float) = self { Some(float as f32) } else { None }
    }

    pub fn json(self) -> Value {
        match self {
            Scalar::Integer(integer) => serde_json::Number::from_i128(integer).into(),
            Scalar::Float(float) => float.into(),
            Scalar::Bool(flag) => flag.into(),
            Scalar::Text(text) => text.into(),
        }
    }
}

/// An array left in the file until it is asked for.
pub struct Array {
    kind: u32,
    pub len: usize,
    bytes: Bytes,
}

impl Array {
    pub fn items(&self) -> impl Iterator<Item = Result<Scalar<'_>, String>> {
        let mut reader = Reader { bytes: &self.bytes, position: 0 };
        (0..self.len).map(move |_| reader.scalar(self.kind))
    }
}
