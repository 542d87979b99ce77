//! Tells the server how far the pipeline is, whether or not anyone is reading the stream.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use chrono::Utc;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::MissedTickBehavior;

use crate::record::Position;
use crate::source::postgres::pgoutput::EPOCH_MICROS;

/// The task that owns the socket's sending half.
pub struct Status {
    signals: Arc<Signals>,
    task: JoinHandle<io::Result<()>>,
}

#[derive(Default)]
struct Signals {
    received: AtomicU64,
    reply: Notify,
    leave: Notify,
}

impl Status {
    pub fn spawn(
        socket: impl AsyncWrite + Send + Unpin + 'static,
        confirmed: watch::Receiver<Position>,
        period: Duration,
    ) -> Self {
        let signals = Arc::<Signals>::default();
        let task = tokio::spawn(report(socket, confirmed, period, signals.clone()));
        Self { signals, task }
    }

    pub fn received(&self, position: Position) {
        self.signals.received.store(position.0, Ordering::Relaxed);
    }

    pub fn reply(&self) {
        self.signals.reply.notify_one();
    }

    /// Reports one last time, and asks the server to end the connection.
    pub async fn leave(&mut self) {
        self.signals.leave.notify_one();
        // A connection that is broken already has nothing left to end.
        let _ = (&mut self.task).await;
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn report(
    mut socket: impl AsyncWrite + Unpin,
    mut confirmed: watch::Receiver<Position>,
    period: Duration,
    signals: Arc<Signals>,
) -> io::Result<()> {
    let mut timer = tokio::time::interval(period);
    timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut output = BytesMut::new();
    let mut leaving = false;
    while !leaving {
        let wants_reply = tokio::select! {
            _ = timer.tick() => true,
            () = signals.reply.notified() => false,
            Ok(()) = confirmed.changed() => false,
            () = signals.leave.notified() => {
                leaving = true;
                false
            }
        };
        let flushed = *confirmed.borrow_and_update();
        let received = Position(signals.received.load(Ordering::Relaxed));
        encode(received.max(flushed), flushed, wants_reply, &mut output)?;
        if leaving {
            frontend::terminate(&mut output);
        }
        socket.write_all_buf(&mut output).await?;
        socket.flush().await?;
    }
    Ok(())
}

fn encode(
    received: Position,
    flushed: Position,
    wants_reply: bool,
    output: &mut BytesMut,
) -> io::Result<()> {
    let mut body = vec![b'r'];
    let applied = flushed;
    for position in [received, flushed, applied] {
        body.put_u64(position.0);
    }
    body.put_i64(Utc::now().timestamp_micros() - EPOCH_MICROS);
    body.put_u8(wants_reply.into());
    frontend::CopyData::new(body.as_slice())?.write(output);
    Ok(())
}

#[cfg(test)]
mod tests {
    use bytes::Buf;
    use tokio::io::{AsyncReadExt, DuplexStream};

    use super::*;

    async fn written_and_flushed(server: &mut DuplexStream) -> (u64, u64) {
        let mut message = [0; 39];
        server.read_exact(&mut message).await.unwrap();
        let mut positions = &message[6..];
        (positions.get_u64(), positions.get_u64())
    }

    #[tokio::test]
    async fn only_the_confirmed_position_is_reported_as_flushed() {
        let (socket, mut server) = tokio::io::duplex(1024);
        let (confirm, confirmed) = watch::channel(Position(10));
        let mut status = Status::spawn(socket, confirmed, Duration::from_secs(3600));
        assert_eq!(written_and_flushed(&mut server).await, (10, 10));
        status.received(Position(30));
        status.reply();
        assert_eq!(written_and_flushed(&mut server).await, (30, 10));
        confirm.send_replace(Position(20));
        assert_eq!(written_and_flushed(&mut server).await, (30, 20));
        drop(confirm);
        status.leave().await;
        assert_eq!(written_and_flushed(&mut server).await, (30, 20));
        assert_eq!(server.read_u8().await.unwrap(), b'X');
    }
}
