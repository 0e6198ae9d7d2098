//! As much of S3's protocol as nearpull uses. Signatures are left to the tests against a real server.

use std::{
    collections::HashMap,
    io::{self, BufReader, Read, Write},
    net::TcpStream,
    thread,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{BucketFault, BucketRequest, Object, PREFIX, State};
use crate::{Headers, headers::read_head};

/// Far below S3's thousand, so that tests meet more than one page.
const PAGE: usize = 20;
const SMALLEST_PART: usize = 5 << 20;
const PIECE: usize = 64 << 10;

struct Reply {
    status: u16,
    headers: Headers,
    body: Bytes,
}

fn reply(status: u16, body: impl Into<Bytes>) -> Reply {
    let mut headers = Headers::default();
    headers.add("etag", "\"etag\"");
    Reply { status, headers, body: body.into() }
}

/// Like S3, it repeats the request's headers.
fn error(status: u16, code: &str, request: &BucketRequest) -> Reply {
    let echo = format!("<CanonicalRequest>{:?}</CanonicalRequest>", request.headers);
    reply(status, format!("<Error><Code>{code}</Code><Message>No.</Message>{echo}</Error>"))
}

pub(super) fn converse(state: &Mutex<State>, mut stream: &TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let (path, request, body) = read(&mut reader)?;
        let script = {
            let mut state = state.lock();
            state.requests.push(request.clone());
            state.received += if request.method == "PUT" && request.key.starts_with("blobs/") {
                body.len() as u64
            } else {
                0
            };
            state.script.clone()
        };
        let fault = script.and_then(|script| script(&request));
        if let Some(BucketFault::Hold(gate)) = &fault {
            gate.pass();
        }
        let (bucket, key) = path[1..].split_once('/').unwrap_or((&path[1..], ""));
        let Reply { status, mut headers, body } = match fault {
            Some(BucketFault::Error(status, code)) => error(status, code, &request),
            _ if bucket != "images" => error(404, "NoSuchBucket", &request),
            _ => answer(&mut state.lock(), key, &request, body),
        };
        headers.add("content-length", body.len());
        stream.write_all(headers.after(&format!("HTTP/1.1 {status} Status")).as_bytes())?;
        let mut sent = 0;
        for piece in body.chunks(PIECE).filter(|_| request.method != "HEAD") {
            match &fault {
                Some(BucketFault::CutAfter(length)) if sent >= *length => return Ok(()),
                Some(BucketFault::StallAfter(length, gate)) if sent >= *length => gate.pass(),
                Some(BucketFault::Rate(rate)) => {
                    thread::sleep(Duration::from_secs(piece.len() as u64).div_f64(*rate as f64))
                }
                _ => {}
            }
            if status < 300 && request.method == "GET" {
                *state.lock().sent.entry(request.key.clone()).or_default() += piece.len() as u64;
            }
            stream.write_all(piece)?;
            sent += piece.len();
        }
    }
}

fn read(reader: &mut BufReader<&TcpStream>) -> io::Result<(String, BucketRequest, Bytes)> {
    let (head, mut fields) = (read_head(reader)?, [httparse::EMPTY_HEADER; 32]);
    let mut parsed = httparse::Request::new(&mut fields);
    parsed.parse(&head).map_err(io::Error::other)?;
    let (headers, target) = (Headers::parsed(parsed.headers), parsed.path.unwrap());
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let query: HashMap<String, String> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
    let mut body = vec![0; headers.content_length().unwrap_or(0) as usize];
    reader.read_exact(&mut body)?;
    let named = query.get("prefix").map_or(path, String::as_str);
    let key = named.split_once(PREFIX).map_or(named, |it| it.1).to_owned();
    Ok((
        path.into(),
        BucketRequest { method: parsed.method.unwrap().into(), key, query, headers },
        body.into(),
    ))
}

fn answer(state: &mut State, key: &str, request: &BucketRequest, body: Bytes) -> Reply {
    let object = |bytes| Object {
        bytes,
        media_type: request.headers.get("content-type").unwrap_or("binary/octet-stream").into(),
        modified: SystemTime::now(),
    };
    let has = |parameter: &str| request.query.contains_key(parameter);
    match (request.method.as_str(), request.query.get("uploadId")) {
        ("GET", _) if has("list-type") => list(state, request),
        ("GET" | "HEAD", _) => match state.objects.get(key) {
            Some(object) => send(object, request),
            None => error(404, "NoSuchKey", request),
        },
        ("POST", None) if has("uploads") => {
            state.next_id += 1;
            state.unfinished.insert(state.next_id.to_string(), Default::default());
            reply(200, format!("<Result><UploadId>{}</UploadId></Result>", state.next_id))
        }
        (_, Some(id)) if !state.unfinished.contains_key(id) => error(404, "NoSuchUpload", request),
        ("PUT", Some(id)) => {
            state.unfinished.get_mut(id).unwrap().insert(request.query["partNumber"].parse().unwrap(), body);
            reply(200, "")
        }
        ("POST", Some(id)) => {
            let parts: Vec<Bytes> = state.unfinished.remove(id).unwrap().into_values().collect();
            if parts.iter().rev().skip(1).any(|part| part.len() < SMALLEST_PART) {
                return error(400, "EntityTooSmall", request);
            }
            state.objects.insert(key.into(), object(parts.concat().into()));
            reply(200, "<Result><ETag>\"etag\"</ETag></Result>")
        }
        ("DELETE", Some(id)) => {
            state.unfinished.remove(id);
            reply(204, "")
        }
        ("PUT", None) => {
            state.objects.insert(key.into(), object(body));
            reply(200, "")
        }
        ("POST", None) if has("delete") => {
            let text = String::from_utf8_lossy(&body);
            let mut deleted = String::new();
            for (key, _) in text.split("<Key>").skip(1).filter_map(|rest| rest.split_once("</Key>")) {
                state.objects.remove(key);
                deleted += &format!("<Deleted><Key>{key}</Key></Deleted>");
            }
            reply(200, format!("<DeleteResult>{deleted}</DeleteResult>"))
        }
        _ => error(501, "NotImplemented", request),
    }
}

fn send(object: &Object, request: &BucketRequest) -> Reply {
    let size = object.bytes.len();
    let mut reply =
        match request.headers.get("range").and_then(|it| it.strip_prefix("bytes=")?.split_once('-')) {
            None => reply(200, object.bytes.clone()),
            Some((first, last)) => {
                let (start, end) =
                    (first.parse().unwrap(), last.parse().map_or(size, |last: usize| size.min(last + 1)));
                if start >= size {
                    return error(416, "InvalidRange", request);
                }
                let mut part = reply(206, object.bytes.slice(start..end));
                part.headers.add("content-range", format!("bytes {start}-{}/{size}", end - 1));
                part
            }
        };
    reply.headers.add("content-type", &object.media_type);
    reply.headers.add("last-modified", httpdate::fmt_http_date(object.modified));
    reply
}

fn list(state: &State, request: &BucketRequest) -> Reply {
    let [prefix, after] =
        ["prefix", "continuation-token"].map(|name| request.query.get(name).map_or("", String::as_str));
    let wanted = state.objects.iter().filter(|(key, _)| key.starts_with(prefix) && key.as_str() > after);
    let page: Vec<_> = wanted.take(PAGE).collect();
    let mut xml = String::new();
    for (key, Object { bytes, modified, .. }) in &page {
        let (size, time) = (bytes.len(), humantime::format_rfc3339_millis(*modified));
        xml += &format!(
            "<Contents><Key>{key}</Key><Size>{size}</Size><LastModified>{time}</LastModified></Contents>"
        );
    }
    if let Some((last, _)) = page.get(PAGE - 1) {
        xml += &format!("<NextContinuationToken>{last}</NextContinuationToken>");
    }
    reply(200, format!("<ListBucketResult>{xml}</ListBucketResult>"))
}
