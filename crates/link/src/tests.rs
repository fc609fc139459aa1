use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::http::Request;
use axum::routing::get;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use farside_testkit::fuzz;
use jiff::Timestamp;
use proptest::prelude::*;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::protocol::Reason;
use crate::tls::{Pin, Server};
use crate::token::Token;
use crate::*;

const KEY: &[u8] = b"0123456789abcdef0123456789abcdef";

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn token() -> Token {
    let enrolment =
        serde_json::json!({"site": "a", "tenant": "t", "endpoint": "hub:1", "caHash": "00"});
    Token::mint(serde_json::from_value(enrolment).unwrap(), KEY, at(0), at(100)).unwrap()
}

#[test]
fn each_bad_token_has_its_reason() {
    let good = token();
    let [header, payload, signature] = good.expose().split('.').collect::<Vec<_>>()[..] else {
        panic!()
    };
    let claims = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(payload).unwrap()).unwrap();
    let longer = BASE64_URL_SAFE_NO_PAD.encode(claims.replace(":100,", ":999,"));
    let none = BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#);
    let other_key = b"fedcba9876543210fedcba9876543210";
    for (text, key, revoked, now, expected) in [
        (good.expose().into(), KEY, "", 99, None),
        (good.expose().into(), KEY, "", 100, Some(Reason::TokenExpired)),
        (good.expose().into(), KEY, &*good.claims.id, 0, Some(Reason::TokenRevoked)),
        (good.expose().into(), other_key, "", 0, Some(Reason::TokenRevoked)),
        (format!("{header}.{longer}.{signature}"), KEY, "", 0, Some(Reason::TokenAltered)),
        (format!("{none}.{payload}.{signature}"), KEY, "", 0, Some(Reason::TokenAltered)),
        (format!("{none}.{payload}."), KEY, "", 0, Some(Reason::TokenUnsigned)),
    ] {
        let result = Token::find_in(&text).unwrap().verify(key, revoked, at(now));
        assert_eq!(result.err().map(|refusal| refusal.reason), expected);
    }
    assert!(Token::find_in(&good.expose()[..60]).err().unwrap().message().contains("cut short"));
}

proptest! {
    #[test]
    fn a_token_is_found_however_it_is_wrapped(
        width in 1..100usize,
        gap in "( |\n|\r\n|\n    |\t|\u{a0})",
        (before, after) in ("(\u{feff}|token: |#cloud-config\ntoken: \")?", "(\nowner: root|\"\n|\r\n)?"),
    ) {
        let token = token();
        let lines: Vec<_> = token.expose().as_bytes().chunks(width).map(String::from_utf8_lossy).collect();
        let found = Token::find_in(&format!("{before}{}{after}", lines.join(&gap))).unwrap();
        prop_assert_eq!(found.expose(), token.expose());
    }
}

/// Serves `routes` as a hub on loopback, and gives the address.
async fn serve(authority: Arc<HubAuthority>, routes: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(Server::hub(authority).unwrap().serve(listener, routes, Duration::from_secs(5)));
    address
}

/// A server with a new authority, its address, and the hash of that authority.
async fn hub() -> (String, String) {
    let (key, certificate) = HubAuthority::generate().unwrap();
    let authority = Arc::new(HubAuthority::from_pem(&key, &certificate).unwrap());
    (serve(authority, Router::new()).await, HubAuthority::ca_hash(&certificate).unwrap())
}

#[tokio::test]
async fn an_impostor_is_refused_in_the_handshake() {
    let _panics = farside_testkit::PanicGuard::new(None);
    let (real, hash) = hub().await;
    let (impostor, _) = hub().await;
    let connect = async |address: &str, pin| {
        tls::connect(dial(address, None).await.unwrap(), pin, None).await
    };
    assert!(connect(&real, Pin::Hub(hash.clone())).await.is_ok());
    let error = connect(&impostor, Pin::Hub(hash)).await.unwrap_err();
    assert!(error.to_string().starts_with("it is not the hub"));
    let node = Pin::Node(NodeKey::generate().unwrap().id());
    assert!(connect(&real, node).await.unwrap_err().to_string().contains("another machine"));
}

#[tokio::test]
async fn stored_keys_on_either_curve_know_each_other() {
    let _panics = farside_testkit::PanicGuard::new(None);
    let curves = [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384];
    for (of_hub, of_node) in curves.into_iter().flat_map(|hub| curves.map(|node| (hub, node))) {
        let [hub, node] =
            [of_hub, of_node].map(|curve| rcgen::KeyPair::generate_for(curve).unwrap());
        let mut params = rcgen::CertificateParams::default();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(0));
        let ca = params.self_signed(&hub).unwrap().pem();
        let authority = Arc::new(HubAuthority::from_pem(&hub.serialize_pem(), &ca).unwrap());
        let node = NodeKey::from_pem(&node.serialize_pem()).unwrap();
        let issued =
            authority.issue(&node.public_key(), Timestamp::now(), Duration::from_secs(600));
        let verifier = authority.clone();
        let check = move |caller: axum::Extension<Arc<tls::Caller>>| async move {
            verifier.verify(caller.peer.as_ref().unwrap()).is_ok().to_string()
        };
        let address = serve(authority, Router::new().route("/", get(check))).await;
        for (certificate, expected) in [(Some(&*issued.unwrap()), "true"), (None, "false")] {
            let pin = Pin::Hub(HubAuthority::ca_hash(&ca).unwrap());
            let key = node.proof(certificate);
            let stream = tls::connect(dial(&address, None).await.unwrap(), pin, key.ok()).await;
            let response = http::send(stream.unwrap(), Request::new(Body::empty())).await.unwrap();
            assert_eq!(to_bytes(response.into_body(), 10).await.unwrap(), expected);
        }
    }
}

#[tokio::test]
async fn a_proxy_connects_only_with_the_right_password() {
    let _panics = farside_testkit::PanicGuard::new(None);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, hash) = hub().await;
    let proxy = listener.local_addr().unwrap();
    let login = |password| HttpProxy::try_from(format!("http://me:{password}@{proxy}")).unwrap();
    let expected = address.clone();
    tokio::spawn(async move {
        loop {
            let mut client = BufReader::new(listener.accept().await.unwrap().0);
            let mut request = String::new();
            while client.read_line(&mut request).await.unwrap() > 2 {}
            if request.starts_with(&format!("CONNECT {expected} "))
                && request.contains("Basic bWU6cEBzcw==")
            {
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                let mut hub = TcpStream::connect(&expected).await.unwrap();
                let _ = tokio::io::copy_bidirectional(&mut client, &mut hub).await;
            } else {
                client.write_all(b"HTTP/1.1 407 Who\r\n\r\n").await.unwrap();
            }
        }
    });
    let refused = format!("{:#}", dial(&address, Some(&login("guess"))).await.unwrap_err());
    assert!(refused.contains("407") && !refused.contains("guess"), "{refused}");
    let stream = dial(&address, Some(&login("p%40ss"))).await.unwrap();
    assert!(tls::connect(stream, Pin::Hub(hash), None).await.is_ok());
}

#[tokio::test]
async fn a_reader_that_stops_holds_up_no_other_and_takes_little_memory() {
    let _panics = farside_testkit::PanicGuard::new(None);
    let (produced, counted) = tokio::sync::watch::channel(0usize);
    let endless = move || async move {
        Body::from_stream(futures::stream::repeat_with(move || {
            produced.send_modify(|bytes| *bytes += 1 << 16);
            std::io::Result::Ok(Bytes::from_static(&[0; 1 << 16]))
        }))
    };
    let routes = Router::new()
        .route("/endless", get(endless))
        .route("/large", get(async || vec![1u8; 16 << 20]));
    let (near, far) = tokio::io::duplex(1 << 16);
    let (hub, hub_driver) = Tunnel::new(near, Side::Hub, Router::new());
    let (_node, node_driver) = Tunnel::new(far, Side::Node, routes);
    tokio::spawn(hub_driver);
    let node_task = tokio::spawn(node_driver);

    let fetch = async |path| hub.send(Request::get(path).body(Body::empty()).unwrap()).await;
    let unread = fetch("/endless").await.unwrap();
    for _ in 0..4 {
        let body = fetch("/large").await.unwrap().into_body();
        assert_eq!(to_bytes(body, usize::MAX).await.unwrap().len(), 16 << 20);
    }
    assert!(*counted.borrow() < 4 << 20, "{} bytes are in flight", *counted.borrow());

    node_task.abort();
    assert!(to_bytes(unread.into_body(), usize::MAX).await.is_err());
    assert!(fetch("/large").await.is_err());
}

#[test]
fn fuzz_tokens() {
    let good = token();
    let parts: Vec<_> = good.expose().split('.').collect();
    let check = |text: &str| match Token::find_in(text) {
        Ok(found) => {
            let result = found.verify(KEY, "", at(0));
            assert!(result.is_err() || found.expose() == good.expose(), "an altered token passes");
            format!("{:?}", result.map_err(|refusal| refusal.reason))
        }
        Err(error) => error.to_string(),
    };
    fuzz(2000, &[good.expose()], |input| check(&String::from_utf8_lossy(input)));
    fuzz(2000, &[BASE64_URL_SAFE_NO_PAD.decode(parts[1]).unwrap()], |claims| {
        check(&format!("{}.{}.{}", parts[0], BASE64_URL_SAFE_NO_PAD.encode(claims), parts[2]))
    });
}

/// What a node sends down a tunnel: yamux's frames, HTTP inside those, and a report inside that.
#[test]
fn fuzz_frames() {
    let frame = |kind: u8, flags: u8, stream: u32, length: usize| {
        [&[0, kind, 0, flags], &stream.to_be_bytes()[..], &(length as u32).to_be_bytes()].concat()
    };
    let report = r#"{"report":{"trouble":"none","progress":null},"time":"2026-01-01T00:00:00Z"}"#;
    let request =
        format!("POST /sync HTTP/1.1\r\ncontent-length: {}\r\n\r\n{report}", report.len());
    let ping = frame(2, 1, 0, 7);
    let window = frame(1, 0, 1, 4096);
    let end = frame(0, 4, 1, 0);
    let sample = [frame(0, 1, 1, request.len()), request.into(), ping, window, end].concat();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let sync = async |body: Body| http::message::<protocol::SyncRequest>(body).await.map(drop);
    let routes = Router::new().route("/sync", axum::routing::post(sync));
    fuzz(2000, &[sample], |input| {
        runtime.block_on(async {
            let (near, mut far) = tokio::io::duplex(1 << 16);
            let (_tunnel, driver) = Tunnel::new(near, Side::Hub, routes.clone());
            let client = async {
                let _ = far.write_all(input).await;
                for _ in 0..8 {
                    tokio::task::yield_now().await;
                }
                let _ = far.shutdown().await;
                let mut response = Vec::new();
                let _ = tokio::io::AsyncReadExt::read_to_end(&mut far, &mut response).await;
                String::from_utf8_lossy(&response).split("date:").next().map(String::from)
            };
            let (error, response) = tokio::join!(driver, client);
            format!("{error} {}", response.unwrap_or_default())
        })
    });
}
