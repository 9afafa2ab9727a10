//! The wire: Batch's REST-JSON and CloudWatch's JSON-RPC over HTTP/1.1, and the faults of both.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use serde_json::{Value, json};

use super::{Shared, calls};

pub(super) struct Call {
    /// In lower case, as in Batch's paths.
    pub(super) name: String,
    pub(super) region: String,
    pub(super) path: String,
    pub(super) body: Value,
}

pub(super) struct Refusal(pub(super) u16, pub(super) &'static str, pub(super) String);

pub(super) type Answer<T = Value> = Result<T, Refusal>;

pub(super) fn require(holds: bool, message: &str) -> Answer<()> {
    let refusal = || Refusal(400, "ClientException", message.to_owned());
    holds.then_some(()).ok_or_else(refusal)
}

pub(super) fn serve(listener: &TcpListener, shared: &Shared) {
    for stream in listener.incoming().flatten() {
        if shared.lock().closing {
            return;
        }
        let shared = shared.clone();
        thread::spawn(move || converse(stream, &shared));
    }
}

fn converse(stream: TcpStream, shared: &Shared) -> Option<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let (status, kind, body) = match answer(&read_call(&mut stream)?, shared)? {
            Ok(body) => (200, String::new(), body.to_string()),
            Err(Refusal(status, kind, message)) => {
                let body = json!({"__type": kind, "message": message});
                (
                    status,
                    format!("x-amzn-errortype: {kind}\r\n"),
                    body.to_string(),
                )
            }
        };
        let length = body.len();
        let reply = format!("HTTP/1.1 {status} -\r\n{kind}content-length: {length}\r\n\r\n{body}");
        stream.get_mut().write_all(reply.as_bytes()).ok()?;
    }
}

fn read_call(stream: &mut BufReader<TcpStream>) -> Option<Call> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        stream
            .read_until(b'\n', &mut head)
            .ok()
            .filter(|&n| n > 0)?;
    }
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(&head).ok()?;
    let header = |name: &str| {
        let header = request
            .headers
            .iter()
            .find(|h| h.name.eq_ignore_ascii_case(name));
        str::from_utf8(header?.value).ok()
    };
    let mut body = vec![0; header("content-length")?.parse().ok()?];
    stream.read_exact(&mut body).ok()?;
    let path = request.path?;
    let name = match header("x-amz-target") {
        Some(target) => target.rsplit('.').next()?,
        None => path.split('/').nth(2)?,
    };
    Some(Call {
        name: name.to_lowercase(),
        // Credential=KEY/DATE/REGION/SERVICE/aws4_request
        region: header("authorization")?.split('/').nth(2)?.to_owned(),
        path: path.to_owned(),
        body: serde_json::from_slice(&body).ok()?,
    })
}

/// `None` drops the connection.
fn answer(call: &Call, shared: &Shared) -> Option<Answer> {
    let state = &mut *shared.lock();
    let name = call.name.as_str();
    state.calls.push((call.name.clone(), call.body.clone()));
    let refuse = |status, kind, message: &str| Some(Err(Refusal(status, kind, message.into())));
    if state.closing {
        return None;
    }
    if (state.throttle_every).is_some_and(|n| state.calls.len().is_multiple_of(n)) {
        return match name {
            "getlogevents" => refuse(400, "ThrottlingException", "Rate exceeded"),
            _ => refuse(429, "TooManyRequestsException", "Too Many Requests"),
        };
    }
    if state.denied.contains(name) || state.denied.contains(call.region.as_str()) {
        let status = if name == "getlogevents" { 400 } else { 403 };
        return refuse(status, "AccessDeniedException", "not authorized");
    }
    if state.broken.contains(name) {
        return refuse(500, "ServerException", "internal error");
    }
    if let Some(stored) = state.drop_submit.take_if(|_| name == "submitjob") {
        assert!(!stored || calls::answer(call, state, shared).is_ok());
        return None;
    }
    Some(calls::answer(call, state, shared))
}
