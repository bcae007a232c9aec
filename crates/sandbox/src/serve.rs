//! This module serves a stand-in on loopback, and applies a [`Fault`] to a real connection.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::serve::ListenerExt;
use bytes::Bytes;
use futures::FutureExt;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;

use crate::faults::Fault;

/// This HTTP server listens on a free loopback port. Dropping it closes the port and every connection.
pub struct Server {
    addr: SocketAddr,
    _alive: oneshot::Sender<()>,
}

impl Server {
    /// # Panics
    /// Panics outside a Tokio runtime, or if no loopback port is free.
    pub fn start(router: Router) -> Self {
        Self::start_with(|_| router)
    }

    /// Starts a server as [`start`](Self::start) does, for a router that must know its own address.
    pub fn start_with(router: impl FnOnce(SocketAddr) -> Router) -> Self {
        let (listener, addr) = listen().expect("could not listen on a loopback port");
        let (alive, dropped) = oneshot::channel::<()>();
        let dropped = dropped.map(drop).shared();
        let shutdown = dropped.clone();
        // A graceful shutdown alone would wait for ever on a request that hangs.
        let router = router(addr).layer(middleware::from_fn(move |request: Request, next: Next| {
            let dropped = dropped.clone();
            async move {
                tokio::select! {
                    response = next.run(request) => response,
                    () = dropped => hang_up(),
                }
            }
        }));
        let listener = listener.tap_io(|stream| {
            // Setting the option fails only if the peer has already gone.
            let _ = stream.set_nodelay(true);
        });
        tokio::spawn(axum::serve(listener, router).with_graceful_shutdown(shutdown).into_future());
        Self { addr, _alive: alive }
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// Returns `http://127.0.0.1:PORT`, with no trailing slash.
    pub fn url(&self) -> String {
        format!("http://{}", self.addr)
    }
}

fn listen() -> io::Result<(TcpListener, SocketAddr)> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let addr = socket.local_addr()?;
    Ok((socket.listen(1024)?, addr))
}

/// Runs `work` halfway through `latency`, so that the time that the work takes counts toward the latency.
pub async fn taking<T>(latency: Duration, work: impl Future<Output = T>) -> T {
    if latency.is_zero() {
        return work.await;
    }
    let due = Instant::now() + latency;
    tokio::time::sleep(latency / 2).await;
    let outcome = work.await;
    // The rest is slept on a thread, because Tokio's timers run a little late, which adds up over calls.
    let rest = move || std::thread::sleep(due.saturating_duration_since(Instant::now()));
    tokio::task::spawn_blocking(rest).await.ok();
    outcome
}

/// Answers with the result of `work`, unless `fault` says otherwise.
pub async fn play(fault: Option<Fault>, work: impl Future<Output = http::Response<Bytes>>) -> Response {
    match fault {
        None => work.await.map(Body::from),
        Some(Fault::Reply(reply)) => reply.map(Body::from),
        Some(Fault::Delay(delay)) => {
            tokio::time::sleep(delay).await;
            work.await.map(Body::from)
        }
        Some(Fault::LoseReply) => {
            work.await;
            hang_up()
        }
        Some(Fault::Hang) => std::future::pending().await,
    }
}

/// Closes the connection. A body that fails at once makes hyper hang up before it sends the status line.
fn hang_up() -> Response {
    let failure = Err::<Bytes, _>(io::Error::from(io::ErrorKind::ConnectionAborted));
    Response::new(Body::from_stream(futures::stream::iter([failure])))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;
    use tokio::sync::mpsc;

    use super::*;

    /// Sends a request to a server that plays `fault`, and waits until its handler is reached.
    async fn request(fault: Fault) -> (Server, TcpStream) {
        let (reached, mut handler) = mpsc::unbounded_channel();
        let server = Server::start(Router::new().fallback(move || {
            reached.send(()).unwrap();
            play(Some(fault), async { http::Response::new(Bytes::from("done")) })
        }));
        let mut stream = TcpStream::connect(server.addr()).await.unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nhost: test\r\n\r\n").await.unwrap();
        handler.recv().await.unwrap();
        (server, stream)
    }

    #[tokio::test]
    async fn a_lost_reply_closes_the_connection_without_a_byte() {
        let (_server, mut stream) = request(Fault::LoseReply).await;
        assert_eq!(stream.read(&mut [0; 64]).await.unwrap(), 0);
    }

    #[tokio::test]
    async fn dropping_the_server_ends_a_hanging_request() {
        let (server, mut stream) = request(Fault::Hang).await;
        drop(server);
        assert_eq!(stream.read(&mut [0; 64]).await.unwrap(), 0);
    }
}
