//! Little-endian fields read in order.

/// A cursor that reports a cut-off file instead of reading past its end.
pub struct Reader<'a> {
    pub bytes: &'a [u8],
    pub position: usize,
}

impl<'a> Reader<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], String> {
        let (position, size) = (self.position, self.bytes.len());
        let taken = self.bytes[position..].get(..len).ok_or_else(|| {
            format!("cut off: {len} bytes are needed at byte {position} and the file has {size}")
        })?;
        self.position += len;
        Ok(taken)
    }

    pub fn word<const N: usize>(&mut self) -> Result<[u8; N], String> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    pub fn u32(&mut self) -> Result<u32, String> {
        self.word().map(u32::from_le_bytes)
    }

    /// A 64-bit size. One too large for this machine is too large for any file on it.
    pub fn size(&mut self) -> Result<usize, String> {
        Ok(usize::try_from(u64::from_le_bytes(self.word()?)).unwrap_or(usize::MAX))
    }
}

pub fn text(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|error| format!("a string is not UTF-8: {error}"))
}
