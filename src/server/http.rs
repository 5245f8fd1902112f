//! The HTTP listener: `/metrics`, `/healthz` and `/readyz`.
//!
//! It has no login, so it only reads, and it bounds its connections, their time and their size.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::metrics;
use crate::blocking::blocking;
use crate::node::Node;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// For the whole of a connection, which carries one request.
const TIMEOUT: Duration = Duration::from_secs(15);

const TEXT: &str = "text/plain; charset=utf-8";
const EXPOSITION: &str = "text/plain; version=0.0.4; charset=utf-8";
const INDEX: &str = "walrelay serves /metrics, /healthz and /readyz here.\n";

/// Serves until it is dropped. `node` yields nothing while the server is still starting.
pub async fn serve(listener: TcpListener, node: Arc<OnceLock<Arc<Node>>>) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() == MAX_CONNECTIONS {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((socket, _)) => drop(connections.spawn(converse(socket, node.get().cloned()))),
            Err(error) => {
                tracing::warn!(%error, "could not accept an HTTP connection");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn converse(socket: TcpStream, node: Option<Arc<Node>>) {
    let service = service_fn(|request| {
        let node = node.clone();
        async move { Ok::<_, Infallible>(respond(request.map(drop), node).await) }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(socket), service);
    if let Ok(Err(error)) = tokio::time::timeout(TIMEOUT, connection).await {
        tracing::debug!(%error, "an HTTP connection failed");
    }
}

async fn respond(request: Request<()>, node: Option<Arc<Node>>) -> Response<Full<Bytes>> {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return response(StatusCode::METHOD_NOT_ALLOWED, TEXT, INDEX);
    }
    let unavailable = |why| response(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n"));
    match (request.uri().path(), node) {
        ("/", _) => response(StatusCode::OK, TEXT, INDEX),
        ("/healthz", _) => response(StatusCode::OK, TEXT, "ok\n"),
        ("/readyz" | "/metrics", None) => unavailable("starting".to_owned()),
        ("/readyz", Some(node)) => match node.unreadiness() {
            Some(why) => unavailable(why),
            None => response(StatusCode::OK, TEXT, "ready\n"),
        },
        ("/metrics", Some(node)) => {
            node.refresh_upstream_slots().await;
            let text = blocking(move || metrics::render(&node)).await;
            response(StatusCode::OK, EXPOSITION, text)
        }
        _ => response(StatusCode::NOT_FOUND, TEXT, INDEX),
    }
}

fn response(
    status: StatusCode,
    kind: &'static str,
    body: impl Into<Bytes>,
) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
