//! Serves a [`Disk`] to QEMU in the Network Block Device protocol: fixed newstyle, whole blocks, simple replies.
//!
//! Flush is not offered. Writes apply in order, and only a checkpoint makes them durable.

use std::io;
use std::io::{BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use belay_store::BLOCK;

use crate::machine::disk::Disk;

const GREETING: &[u8] = b"NBDMAGICIHAVEOPT\x00\x03";
const OPTION_REPLY: u64 = 0x0003_e889_0455_65a9;
const OPTION_GO: u32 = 7;
const REPLY_ACK: u32 = 1;
const REPLY_INFO: u32 = 3;
const REPLY_UNSUPPORTED: u32 = 0x8000_0001;
const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;
const HAS_FLAGS: u16 = 1;
const REQUEST: u32 = 0x2560_9513;
const REPLY: u32 = 0x6744_6698;
const READ: u16 = 0;
const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;
const ERROR_IO: u32 = 5;
const ERROR_INVALID: u32 = 22;
const MAX_TRANSFER: u32 = 4 << 20;

/// Serves `disk` on `socket` until the client disconnects.
pub(super) fn serve(mut socket: &UnixStream, disk: &Disk) -> io::Result<()> {
    let mut input = BufReader::new(socket);
    negotiate(&mut input, socket, disk.bytes())?;
    let mut buffer = Vec::new();
    loop {
        let magic = u32::from_be_bytes(take(&mut input)?);
        let _flags: [u8; 2] = take(&mut input)?;
        let command = u16::from_be_bytes(take(&mut input)?);
        let cookie: [u8; 8] = take(&mut input)?;
        let (offset, length) = (u64::from_be_bytes(take(&mut input)?), u32::from_be_bytes(take(&mut input)?));
        if magic != REQUEST || length > MAX_TRANSFER || command == DISCONNECT {
            return Ok(());
        }
        buffer.resize(16 + length as usize, 0);
        let (header, data) = buffer.split_at_mut(16);
        if command == WRITE {
            input.read_exact(data)?;
        }
        let is_valid = (offset | u64::from(length)).is_multiple_of(BLOCK as u64)
            && offset.saturating_add(length.into()) <= disk.bytes();
        let outcome = match command {
            READ if is_valid => disk.read(offset / BLOCK as u64, data).map_err(report),
            WRITE if is_valid => disk.write(offset / BLOCK as u64, data).map_err(report),
            _ => Err(ERROR_INVALID),
        };
        header.copy_from_slice(
            &[&REPLY.to_be_bytes()[..], &outcome.err().unwrap_or(0).to_be_bytes(), &cookie].concat(),
        );
        socket.write_all(if command == READ && outcome.is_ok() { &buffer } else { &buffer[..16] })?;
    }
}

fn report(error: io::Error) -> u32 {
    eprintln!("the machine's disk failed: {error}");
    ERROR_IO
}

fn negotiate(input: &mut impl Read, mut socket: &UnixStream, size: u64) -> io::Result<()> {
    socket.write_all(GREETING)?;
    let _client_flags: [u8; 4] = take(input)?;
    loop {
        let _magic: [u8; 8] = take(input)?;
        let (option, length) = (u32::from_be_bytes(take(input)?), u32::from_be_bytes(take(input)?));
        io::copy(&mut input.take(length.into()), &mut io::sink())?;
        let mut reply = |kind: u32, body: &[u8]| {
            let fields = [option, kind, body.len() as u32].map(u32::to_be_bytes);
            socket.write_all(&[&OPTION_REPLY.to_be_bytes(), fields.as_flattened(), body].concat())
        };
        if option != OPTION_GO {
            reply(REPLY_UNSUPPORTED, &[])?;
            continue;
        }
        reply(
            REPLY_INFO,
            &[&INFO_EXPORT.to_be_bytes()[..], &size.to_be_bytes(), &HAS_FLAGS.to_be_bytes()].concat(),
        )?;
        let sizes = [BLOCK as u32, BLOCK as u32, MAX_TRANSFER].map(u32::to_be_bytes);
        reply(REPLY_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), sizes.as_flattened()].concat())?;
        return reply(REPLY_ACK, &[]);
    }
}

fn take<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}
