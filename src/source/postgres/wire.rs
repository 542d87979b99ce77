//! Postgres's messages over a socket: framing, errors and simple queries.

use std::io;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use foldhash::HashMap;
use futures_util::FutureExt;
use postgres_protocol::message::backend::{Header, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_postgres::error::SqlState;

use super::link::ReadWakeups;

/// The tag and the length that start each message.
pub const HEADER_BYTES: usize = 5;

/// Replies outside the stream are small, so a longer one means that the peer is not Postgres.
const LONGEST_REPLY: usize = 16 << 20;

const COPY_BOTH_RESPONSE: u8 = b'W';

pub trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

pub type Rows = Vec<Vec<Option<String>>>;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the server reported an error")]
    Server(#[from] ServerError),
    #[error("the connection failed")]
    Io(#[from] io::Error),
    #[error("the server's reply does not follow the PostgreSQL protocol")]
    Protocol,
    /// The server and the URL's options cannot agree.
    #[error("{problem}")]
    Mismatch {
        problem: &'static str,
        help: &'static str,
    },
}

impl WireError {
    pub fn code(&self) -> Option<&SqlState> {
        match self {
            Self::Server(error) => Some(&error.code),
            _ => None,
        }
    }
}

/// An error or a notice from the server.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ServerError {
    pub code: SqlState,
    pub message: String,
    pub detail: String,
    /// The server's function that raised it, which unlike the message is never translated.
    pub routine: String,
}

impl ServerError {
    pub fn parse(body: &[u8]) -> Self {
        let field = |tag: u8| {
            let mut fields = body.split(|byte| *byte == 0);
            let text = fields.find_map(|field| field.strip_prefix(&[tag]));
            String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
        };
        Self {
            code: SqlState::from_code(&field(b'C')),
            message: field(b'M'),
            detail: field(b'D'),
            routine: field(b'R'),
        }
    }
}

/// The tag and the whole length of the message that `input` starts with, once its header is there.
pub fn peek(input: &[u8]) -> Result<Option<(u8, usize)>, WireError> {
    let header = Header::parse(input).map_err(|_| WireError::Protocol)?;
    Ok(header.map(|header| (header.tag(), header.len() as usize + 1)))
}

pub fn closed() -> WireError {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed it").into()
}

/// Says goodbye if that takes no waiting, which keeps a complaint out of the server's log.
pub fn hang_up(socket: &mut dyn Socket) {
    let mut goodbye = BytesMut::new();
    frontend::terminate(&mut goodbye);
    let _ = socket.write_all(&goodbye).now_or_never();
}

pub struct Wire {
    socket: Box<dyn Socket>,
    wakeups: Option<ReadWakeups>,
    input: BytesMut,
    parameters: HashMap<String, String>,
}

impl Drop for Wire {
    fn drop(&mut self) {
        // During a login the server expects a password, or nothing.
        if !self.parameters.is_empty() {
            hang_up(&mut self.socket);
        }
    }
}

impl Wire {
    pub fn new(socket: impl Socket + 'static, wakeups: Option<ReadWakeups>) -> Self {
        Self {
            socket: Box::new(socket),
            wakeups,
            input: BytesMut::new(),
            parameters: HashMap::default(),
        }
    }

    /// `None` if the server would stall while nobody listens.
    pub fn wakeups(&self) -> Option<ReadWakeups> {
        self.wakeups.clone()
    }

    /// The socket, and what was read from it but not used yet.
    pub fn into_parts(mut self) -> (Box<dyn Socket>, BytesMut) {
        let socket = std::mem::replace(&mut self.socket, Box::new(tokio::io::empty()));
        (socket, self.input.split())
    }

    /// One of the settings that the server reports unasked.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub async fn send(
        &mut self,
        encode: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> Result<(), WireError> {
        let mut output = BytesMut::new();
        encode(&mut output)?;
        self.socket.write_all(&output).await?;
        Ok(self.socket.flush().await?)
    }

    /// The next message that is not a notice or a parameter.
    pub async fn receive(&mut self) -> Result<Message, WireError> {
        loop {
            let (_, mut frame) = self.frame().await?;
            match Message::parse(&mut frame) {
                Ok(Some(Message::NoticeResponse(_))) => {}
                Ok(Some(Message::ParameterStatus(status))) => {
                    if let (Ok(name), Ok(value)) = (status.name(), status.value()) {
                        self.parameters.insert(name.into(), value.into());
                    }
                }
                Ok(Some(message)) => return Ok(message),
                _ => return Err(WireError::Protocol),
            }
        }
    }

    /// Runs statements with the simple protocol, the only one that replication connections take.
    pub async fn query(&mut self, sql: &str) -> Result<Rows, WireError> {
        self.send(|output| frontend::query(sql, output)).await?;
        let mut rows = Rows::new();
        loop {
            match self.receive().await {
                Ok(Message::DataRow(row)) => {
                    let text = |range| String::from_utf8_lossy(&row.buffer()[range]).into_owned();
                    let cells = row.ranges().map(|range| Ok(range.map(text))).collect();
                    rows.push(cells.map_err(|_| WireError::Protocol)?);
                }
                Ok(Message::ReadyForQuery(_)) => return Ok(rows),
                Ok(_) => {}
                Err(error) => return Err(self.recover(error).await),
            }
        }
    }

    /// Runs a command after which both sides send copy data.
    pub async fn start_copy(&mut self, command: &str) -> Result<(), WireError> {
        self.send(|output| frontend::query(command, output)).await?;
        while self.frame().await?.0 != COPY_BOTH_RESPONSE {}
        Ok(())
    }

    /// Reads on to the end of a failed query, so that the connection can take another.
    async fn recover(&mut self, error: WireError) -> WireError {
        if error.code().is_some() {
            while !matches!(self.receive().await, Ok(Message::ReadyForQuery(_)) | Err(_)) {}
        }
        error
    }

    async fn frame(&mut self) -> Result<(u8, BytesMut), WireError> {
        loop {
            match peek(&self.input)? {
                Some((_, length)) if length > LONGEST_REPLY => return Err(WireError::Protocol),
                Some((tag, length)) if length <= self.input.len() => {
                    let frame = self.input.split_to(length);
                    return match tag {
                        b'E' => Err(ServerError::parse(&frame[HEADER_BYTES..]).into()),
                        _ => Ok((tag, frame)),
                    };
                }
                _ => self.input.reserve(4096),
            }
            if self.socket.read_buf(&mut self.input).await? == 0 {
                return Err(closed());
            }
        }
    }
}
