//! Protocol messages, from clients and from an upstream.

use bytes::BytesMut;
use walrelay::pgclient;
use walrelay_wire::replication::{Feedback, Streamed};
use walrelay_wire::{Frame, Request, Startup};

pub fn run(input: &[u8]) {
    if let Ok(Some(body)) = Frame::split_startup(&mut input.into()) {
        let _ = Startup::parse(&body);
    }
    let mut input = BytesMut::from(input);
    while let Ok(Some(frame)) = Frame::split(&mut input, 1 << 20) {
        if let Ok(Request::Bind(bind)) = Request::parse(&frame) {
            assert_eq!(bind.parameters.len(), bind.parameters.count());
        }
        let _ = (Feedback::parse(&frame.body), Streamed::parse(&frame.body));
        let _ = (
            pgclient::parse_error(&frame.body),
            pgclient::Client::values(&frame),
        );
    }
}
