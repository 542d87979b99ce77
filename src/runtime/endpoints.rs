//! `[metrics] listen`: `/metrics`, `/healthz` and `/readyz`.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::{Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::{Monitor, Phase};
use crate::{Error, Result};

const STALL_UNTIL_NOT_READY: Duration = Duration::from_secs(10);
/// Well past a request's timeout, which the pipeline gets over by itself.
const STALL_UNTIL_UNHEALTHY: Duration = Duration::from_secs(120);
const TIME_FOR_A_CLIENT: Duration = Duration::from_secs(5);
const CLIENTS_AT_ONCE: usize = 64;
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(1);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves the endpoints, if there is an address, for as long as the work lasts.
pub async fn serving<T>(
    address: Option<SocketAddr>,
    monitor: &Monitor,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Some(address) = address else {
        return work.await;
    };
    let serve = async {
        let listener = listen(address).await?;
        let clients = stream::repeat(()).then(|()| listener.accept());
        clients
            .for_each_concurrent(CLIENTS_AT_ONCE, |client| async {
                match client {
                    Ok((socket, _)) => answer(socket, monitor).await,
                    Err(_) => sleep(BETWEEN_ATTEMPTS).await,
                }
            })
            .await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        failed = serve => failed,
        ended = work => ended,
    }
}

/// A standby on the same machine gets the port along with the slot.
async fn listen(address: SocketAddr) -> Result<TcpListener> {
    let mut has_warned = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => {
                let address = listener.local_addr().unwrap_or(address);
                tracing::info!("serving metrics at http://{address}/metrics");
                return Ok(listener);
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("{address} is in use; metrics are served once it is free");
                }
                sleep(BETWEEN_ATTEMPTS).await;
            }
            Err(error) => {
                return Err(Error::failed(format!("cannot serve metrics at {address}"))
                    .because(&error)
                    .with_help("set `listen` under [metrics] to an address of this machine"));
            }
        }
    }
}

async fn answer(socket: TcpStream, monitor: &Monitor) {
    let service = service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(respond(request.uri().path(), monitor)))
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(socket), service);
    // A client's faults are its own.
    let _ = timeout(TIME_FOR_A_CLIENT, connection).await;
}

fn respond(path: &str, monitor: &Monitor) -> Response<String> {
    let (status, body) = match path {
        "/metrics" => (StatusCode::OK, monitor.exposition()),
        "/readyz" if let held_up @ [_, ..] = &*monitor.held_up(STALL_UNTIL_NOT_READY) => (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("{}\n", held_up.join("\n")),
        ),
        _ => health(path, monitor.phase(), monitor.stalled_for()),
    };
    let kind = match path {
        "/metrics" => OPEN_METRICS,
        _ => "text/plain; charset=utf-8",
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let kind = header::HeaderValue::from_static(kind);
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response
}

fn health(path: &str, phase: Phase, stalled_for: Duration) -> (StatusCode, String) {
    let (longest_stall, is_in_phase) = match path {
        "/healthz" => (STALL_UNTIL_UNHEALTHY, true),
        "/readyz" => (
            STALL_UNTIL_NOT_READY,
            !matches!(phase, Phase::Starting | Phase::Reconnecting),
        ),
        _ => {
            let hint = "try /metrics, /healthz or /readyz\n";
            return (StatusCode::NOT_FOUND, hint.to_owned());
        }
    };
    let (name, seconds) = (phase.name(), stalled_for.as_secs());
    match () {
        () if stalled_for >= longest_stall => (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("{name}, with no progress for {seconds}s\n"),
        ),
        () if !is_in_phase => (StatusCode::SERVICE_UNAVAILABLE, format!("{name}\n")),
        () => (StatusCode::OK, format!("{name}\n")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_ends_readiness_first_and_health_later() {
        let statuses = |phase, seconds| {
            ["/readyz", "/healthz"]
                .map(|path| health(path, phase, Duration::from_secs(seconds)).0.as_u16())
        };
        assert_eq!(statuses(Phase::Starting, 0), [503, 200]);
        assert_eq!(statuses(Phase::Standby, 0), [200, 200]);
        assert_eq!(statuses(Phase::Streaming, 9), [200, 200]);
        assert_eq!(statuses(Phase::Streaming, 10), [503, 200]);
        assert_eq!(statuses(Phase::Copying, 120), [503, 503]);
        assert_eq!(statuses(Phase::Reconnecting, 1), [503, 200]);
    }
}
