//! Agreeing on a job token through the key-value store that torchrun keeps at `MASTER_PORT`.
//!
//! Each rank offers a random token, and all get the first. The store admits whoever can reach it,
//! so the token is deleted there as soon as the ranks have met.

use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use crate::wire::{TOKEN_CHARS, invalid, new_token, read_array};

/// How a connection to PyTorch's `TCPStore` opens, and the two requests.
const GREETING: [u8; 5] = [0, 0xce, 0xf7, 0x85, 0x3c];
const COMPARE_SET: u8 = 2;
const DELETE: u8 = 8;

/// The store is there before any rank starts.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Store {
    address: (String, u16),
    key: String,
}

impl Store {
    pub(crate) fn new(host: &str, port: u16, run: &str) -> Self {
        Self {
            address: (host.to_owned(), port),
            key: format!("/opweave/{run}/token"),
        }
    }

    pub(crate) fn token(&self) -> io::Result<String> {
        let mut answer = self.request(COMPARE_SET, &[&self.key, "", &new_token()?])?;
        if u64::from_le_bytes(read_array(&mut answer)?) != TOKEN_CHARS as u64 {
            return Err(invalid("something other than a token"));
        }
        let token: [u8; TOKEN_CHARS] = read_array(&mut answer)?;
        Ok(String::from_utf8_lossy(&token).into_owned())
    }

    pub(crate) fn forget_token(&self) -> io::Result<()> {
        read_array::<8>(&mut self.request(DELETE, &[&self.key])?).map(drop)
    }

    fn request(&self, kind: u8, fields: &[&str]) -> io::Result<TcpStream> {
        let mut addresses = self.address.to_socket_addrs()?;
        let stream = addresses.find_map(|to| TcpStream::connect_timeout(&to, TIMEOUT).ok());
        let mut stream = stream.ok_or(io::ErrorKind::NotConnected)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let mut bytes = [&GREETING[..], &[kind]].concat();
        for field in fields {
            bytes.extend((field.len() as u64).to_le_bytes());
            bytes.extend(field.as_bytes());
        }
        stream.write_all(&bytes).map(|()| stream)
    }
}
