//! Messages on a worker's socket: a length, then that many bytes.

use std::io::{self, Read, Write};

pub fn write(mut socket: impl Write, message: &[u8]) -> io::Result<()> {
    socket.write_all(&message.len().to_ne_bytes())?;
    socket.write_all(message)
}

pub fn read(mut socket: impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let mut message = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut message)?;
    Ok(message)
}
