//! Callbacks and their credits (RFC 8167).

use super::*;
use crate::Error;
use crate::transport::{Responder, ResponderEvent};

fn event(
    responder: &mut RdmaResponder,
) -> Option<ResponderEvent<super::super::responder::ReplyContext>> {
    match responder.poll_event(&mut context()) {
        Poll::Ready(event) => Some(event.unwrap()),
        Poll::Pending => None,
    }
}

/// A responder with callback 7 outstanding.
fn calling_back() -> (RdmaResponder, Peer) {
    let (connection, mut client) = Peer::connect(LINUX);
    let mut responder = RdmaResponder::new(connection, &CreditPool::new(usize::MAX));
    assert_eq!(responder.reverse_window(), 1);
    assert_eq!(responder.reverse_bytes_max(), 4068);
    responder.send_callback(7, &call(7, &[])).unwrap();
    assert!(event(&mut responder).is_none());
    assert_eq!(client.receive(), (inline_header(7, 8), flat(&call(7, &[]))));
    (responder, client)
}

#[test]
fn a_forward_call_with_a_callbacks_xid_does_not_answer_it() {
    for (grant, window) in [(0, 1), (2, 2), (16, 8)] {
        let (mut responder, mut client) = calling_back();
        client.send(inline_header(7, 128), &flat(&call(7, &[])));
        assert!(matches!(
            event(&mut responder),
            Some(ResponderEvent::Head(_))
        ));
        assert_eq!(responder.reverse_window(), 1);

        client.send(inline_header(7, grant), &flat(&reply(7, &[])));
        let Some(ResponderEvent::Ended(answer)) = event(&mut responder) else {
            panic!("the callback has not ended")
        };
        assert_eq!(answer.reply.unwrap().stream, flat(&reply(7, &[])));
        assert_eq!(responder.reverse_window(), window);
    }
}

#[test]
fn an_error_ends_a_callback_and_a_stray_reply_is_dropped() {
    let (mut responder, mut client) = calling_back();
    for _ in 0..200 {
        client.send(inline_header(8, 5), &flat(&reply(8, &[])));
        assert!(event(&mut responder).is_none());
    }
    client.send_raw(words(&[7, 1, 5, 4, 2]));
    let Some(ResponderEvent::Ended(CallOutcome { xid: 7, reply })) = event(&mut responder) else {
        panic!("the callback has not ended")
    };
    assert!(matches!(
        reply,
        Err(Error::RpcOverRdma(RdmaErrorCode::Chunk))
    ));
    assert_eq!(responder.reverse_window(), 1);
}

#[test]
fn a_client_answers_a_callback_inline_with_the_reverse_grant() {
    let (connection, mut server) = Peer::connect(LINUX);
    let mut requester = RdmaRequester::new(connection, Padding::Auto);
    server.send(inline_header(7, 2), &flat(&call(7, &[])));
    let polled = requester.poll_event(&mut context());
    assert!(matches!(
        polled,
        Poll::Ready(Ok(RequesterEvent::Callback(_, 7)))
    ));

    requester.answer_callback(7, &reply(7, &[])).unwrap();
    requester
        .answer_callback(8, &reply(8, &[pattern(4096)]))
        .unwrap();
    assert!(answer(&mut requester).is_none());
    assert_eq!(
        server.receive(),
        (inline_header(7, 8), flat(&reply(7, &[])))
    );
    assert_eq!(server.receive().0.body, Body::Error(RdmaErrorCode::Chunk));
    assert_eq!(requester.credits(), 1);
}

#[test]
fn a_callback_with_chunks_is_refused() {
    let (connection, mut server) = Peer::connect(LINUX);
    let mut requester = RdmaRequester::new(connection, Padding::Auto);
    for send in [
        words(&[7, 1, 2, 0, 0, 0, 1, 1, 9, 64, 0, 0, 7, 0]),
        words(&[7, 1, 2, 1, 1, 0, 9, 64, 0, 0, 0, 0, 0]),
    ] {
        server.send_raw(send);
        assert!(requester.poll_event(&mut context()).is_pending());
        assert_eq!(server.receive_raw().unwrap().0, words(&[7, 1, 8, 4, 2]));
    }
}
