//! Reads the socket in large pieces, and cuts them at the end of a message.

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::source::postgres::wire::{self, WireError};

const BUFFER_BYTES: usize = 256 << 10;

pub struct Input<R> {
    socket: R,
    /// Longer than usual only while it holds one message that needs all of it.
    buffer: Vec<u8>,
    filled: usize,
}

impl<R: AsyncRead + Unpin> Input<R> {
    pub fn new(socket: R, unread: &[u8]) -> Self {
        let mut buffer = vec![0; BUFFER_BYTES.max(unread.len())];
        buffer[..unread.len()].copy_from_slice(unread);
        Self {
            socket,
            buffer,
            filled: unread.len(),
        }
    }

    /// Waits for input, then takes all that is ready. Returns how much it now holds.
    pub async fn fill(&mut self) -> Result<usize, WireError> {
        match self.socket.read(&mut self.buffer[self.filled..]).await? {
            0 => return Err(wire::closed()),
            read => self.filled += read,
        }
        while self.filled < self.buffer.len() {
            let room = &mut self.buffer[self.filled..];
            match self.socket.read(room).now_or_never() {
                Some(Ok(read @ 1..)) => self.filled += read,
                // A failure shows at the next read, after the server's last words were heard.
                _ => break,
            }
        }
        Ok(self.filled)
    }

    /// Takes out the whole messages, in an allocation that is no larger than they are.
    /// Without any, it makes room for the rest of the first.
    pub fn take(&mut self) -> Result<Option<Bytes>, WireError> {
        let mut whole = 0;
        while let Some((_, length)) = wire::peek(&self.buffer[whole..self.filled])? {
            if whole + length <= self.filled {
                whole += length;
                continue;
            }
            if whole == 0 && length > self.buffer.len() {
                let mut larger = vec![0; length];
                larger[..self.filled].copy_from_slice(&self.buffer[..self.filled]);
                self.buffer = larger;
            }
            break;
        }
        if whole == 0 {
            return Ok(None);
        }
        let messages = if whole == self.buffer.len() {
            std::mem::replace(&mut self.buffer, vec![0; BUFFER_BYTES]).into()
        } else {
            let messages = Bytes::copy_from_slice(&self.buffer[..whole]);
            self.buffer.copy_within(whole..self.filled, 0);
            messages
        };
        self.filled -= whole;
        Ok(Some(messages))
    }

    /// Throws away all that is ready. Tells whether the connection has ended.
    pub fn discard(&mut self) -> bool {
        while let Some(read) = self.socket.read(&mut self.buffer).now_or_never() {
            if !matches!(read, Ok(1..)) {
                return true;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(length: usize) -> Vec<u8> {
        let mut message = vec![b'd'; length];
        message[1..5].copy_from_slice(&(length as u32 - 1).to_be_bytes());
        message
    }

    #[tokio::test]
    async fn messages_of_any_size_come_out_whole_and_the_buffer_shrinks_again() {
        let sent = [100, BUFFER_BYTES - 102, 3 * BUFFER_BYTES, 5, 30].map(message);
        let sent = sent.concat();
        let mut input = Input::new(&sent[3..], &sent[..3]);
        let mut pieces = Vec::new();
        while input.fill().await.is_ok() {
            pieces.extend(input.take().unwrap());
        }
        let lengths: Vec<_> = pieces.iter().map(Bytes::len).collect();
        assert_eq!(lengths, [BUFFER_BYTES - 2, 3 * BUFFER_BYTES, 35]);
        assert!(pieces.concat() == sent);
        assert_eq!(input.buffer.len(), BUFFER_BYTES);
    }
}
