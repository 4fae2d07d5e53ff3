//! Splits a byte stream into frames, so that a reader can start at any byte and find the next whole message.
//!
//! A frame is a postcard message, encoded so that it holds no zero byte (COBS), between two zeros. If a guest is saved
//! without being frozen first, the stream may be cut at any byte in either direction. The next frame's leading zero
//! ends the incomplete frame, which is dropped because no proper prefix of a postcard message decodes.

use std::io::{self, BufRead, BufReader, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Longer frames are dropped without being decoded. This is above the kernel's limit on a command's arguments.
pub const MAX_FRAME: usize = 8 << 20;
const MAX_RUN: usize = 254;
const DATA_END: u8 = 1;

pub fn encode<T: Serialize>(message: &T) -> io::Result<Vec<u8>> {
    let plain = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let mut frame = Vec::with_capacity(plain.len() + plain.len() / MAX_RUN + 3);
    frame.push(0);
    let mut rest = &plain[..];
    loop {
        let reach = &rest[..rest.len().min(MAX_RUN)];
        let zero = memchr::memchr(0, reach);
        let run = zero.unwrap_or(reach.len());
        frame.push(run as u8 + 1);
        frame.extend_from_slice(&rest[..run]);
        if zero.is_none() && run < MAX_RUN {
            break;
        }
        rest = &rest[run + usize::from(zero.is_some())..];
    }
    frame.push(0);
    if frame.len() > MAX_FRAME {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "the message is larger than 8 MiB"));
    }
    Ok(frame)
}

/// A frame that is followed by `data` as it is, which spares the reader from decoding it. `message` must give its length.
///
/// If the stream may have been cut inside such data, as many zeros must be sent before the next frame.
pub fn with_data<T: Serialize>(message: &T, data: &[u8]) -> io::Result<Vec<u8>> {
    Ok([&encode(message)?, data, &[DATA_END]].concat())
}

pub fn write<T: Serialize>(mut link: impl Write, message: &T) -> io::Result<()> {
    link.write_all(&encode(message)?)
}

fn decode<T: DeserializeOwned>(mut stuffed: &[u8]) -> Option<T> {
    let mut plain = Vec::with_capacity(stuffed.len());
    while let Some((&code, rest)) = stuffed.split_first() {
        let (run, rest) = rest.split_at_checked(usize::from(code) - 1)?;
        plain.extend_from_slice(run);
        if run.len() < MAX_RUN && !rest.is_empty() {
            plain.push(0);
        }
        stuffed = rest;
    }
    postcard::from_bytes(&plain).ok()
}

pub struct Reader<R> {
    link: BufReader<R>,
    partial: Vec<u8>,
}

impl<R: Read> Reader<R> {
    pub fn new(link: R) -> Self {
        Self { link: BufReader::with_capacity(128 << 10, link), partial: Vec::new() }
    }

    /// Reads the data that follows a frame made by [`with_data`], into the start of `room`. `None` if it was cut.
    pub fn read_data<'a>(&mut self, length: usize, room: &'a mut [u8]) -> Option<&'a [u8]> {
        let room = room.get_mut(..=length)?;
        let buffered = self.link.buffer().read(room).ok()?;
        self.link.consume(buffered);
        self.link.get_mut().read_exact(&mut room[buffered..]).ok()?;
        room.strip_suffix(&[DATA_END])
    }

    /// Returns the next whole message, or `None` at the end of the input. Reading may continue even after `None`.
    pub fn read<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            let available = match self.link.fill_buf() {
                Ok([]) => return Ok(None),
                Ok(available) => available,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            let end = memchr::memchr(0, available);
            let length = end.unwrap_or(available.len());
            if self.partial.len() <= MAX_FRAME {
                self.partial.extend_from_slice(&available[..length]);
            }
            self.link.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                let fits = (1..=MAX_FRAME).contains(&self.partial.len());
                let message = fits.then(|| decode(&self.partial)).flatten();
                self.partial.clear();
                if message.is_some() {
                    return Ok(message);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Output, StreamId, ToHost};

    fn data(bytes: Vec<u8>) -> ToHost {
        ToHost::Output { stream: StreamId(7), output: Output::Stdout(bytes.into()) }
    }

    fn read_all(link: &[u8]) -> Vec<ToHost> {
        let mut reader = Reader::new(link);
        std::iter::from_fn(|| reader.read().unwrap()).collect()
    }

    #[test]
    fn every_length_round_trips_with_and_without_zeros() {
        for length in 0..800 {
            for period in [1, 3, 254, 255, 1000] {
                let message = data((1..=length).map(|i| u8::from(i % period != 0)).collect());
                assert_eq!(read_all(&encode(&message).unwrap()), [message]);
            }
        }
    }

    #[test]
    fn a_frame_torn_at_any_byte_is_dropped_and_the_next_is_read() {
        let torn = encode(&data((0..700).map(|i| (i % 256) as u8).collect())).unwrap();
        for cut in 0..torn.len() - 1 {
            let link = [&torn[..cut], &encode(&ToHost::Booted).unwrap()].concat();
            assert_eq!(read_all(&link), [ToHost::Booted], "cut at {cut}");
        }
    }

    #[test]
    fn a_flood_without_an_end_is_not_kept() {
        let link = [vec![1; MAX_FRAME * 3], encode(&ToHost::Booted).unwrap()].concat();
        let mut reader = Reader::new(&link[..]);
        assert_eq!(reader.read().unwrap(), Some(ToHost::Booted));
        assert!(reader.partial.capacity() <= MAX_FRAME * 2 + (256 << 10));
    }
}
