//! A fault that does not strike would let the proxy's tests pass for nothing.

use std::{io::ErrorKind, time::Duration};

use nearpull_testkit::{Auth, Blob, Excess, Fault, Gate, Image, KIB, MIB, Registry, Reply, Runtime, When};

#[test]
fn a_private_image_is_pulled_only_with_its_login() {
    for auth in [Auth::Bearer, Auth::Basic] {
        let (registry, image) =
            (Registry::with().auth(auth).cdn().start(), Image::new(&[MIB, KIB]).multi_platform());
        registry.push("app", "v1", &image);
        registry.set_user("alice", "right");
        registry.make_private("app", &["alice"]);
        let app = registry.client("app");

        assert!(app.pull("v1", &image).is_err());
        assert!(app.with_login("alice", "wrong").pull("v1", &image).is_err());
        app.with_login("alice", "right").pull("v1", &image).unwrap();
        assert_eq!(registry.bytes_sent(), image.size());
    }
}

#[test]
fn faults_strike_the_byte_that_they_name() {
    let (registry, blob, gate) = (Registry::start(), Blob::generate(MIB), Gate::closed());
    registry.push_blob("app", &blob);
    let call = registry.client("app").blob(&blob);

    registry.once(When::blobs(), Fault::CutAt(1000));
    call.clone().range("0-999").get().assert_status(206);
    let mut cut = call.open();
    assert_eq!((cut.drain().unwrap_err().kind(), cut.received), (ErrorKind::UnexpectedEof, 1000));

    registry.once(When::blobs(), Fault::FlipAt(1000));
    let mut flipped = call.get();
    flipped.body[1000] ^= 0xff;
    flipped.assert_is(&blob);

    registry.forget();
    registry.once(When::blobs(), Fault::HoldAt(1000, gate.clone()));
    let held = call.open();
    gate.wait_for(1);
    assert_eq!(registry.bytes_sent(), 1000);
    gate.open();
    held.verify(&blob).unwrap();
}

#[test]
fn a_stopped_registry_refuses_connections_until_it_resumes() {
    let registry = Registry::start();
    let call = registry.client("app").manifest("v1");
    registry.stop();
    assert_eq!(call.try_send("GET").unwrap_err().kind(), ErrorKind::ConnectionRefused);
    registry.resume();
    call.get().assert_status(404);
}

#[test]
#[should_panic(expected = "a scripted fault never fired: crates/testkit/tests/faults.rs")]
fn a_fault_that_never_fires_fails_its_test() {
    let (registry, blob) = (Registry::start(), Blob::generate(KIB));
    registry.push_blob("app", &blob);
    registry.once(When::blobs(), Fault::CutAt(MIB));
    registry.client("app").blob(&blob).get().assert_is(&blob);
}

#[test]
fn transfers_past_the_limit_are_refused_until_one_ends() {
    for (excess, status) in
        [(Excess::Status(503), Some(503)), (Excess::RetryAfter(10), Some(429)), (Excess::Close, None)]
    {
        let (registry, blob) = (Registry::with().transfer_limit(2, excess).start(), Blob::generate(MIB));
        let (gate, call) = (Gate::closed(), registry.client("app").blob(&blob));
        registry.push_blob("app", &blob);
        registry.always(When::blobs(), Fault::HoldAt(KIB, gate.clone()));
        let [first, _second] = [call.open(), call.open()];

        assert_eq!(call.try_send("GET").ok().map(|answer| answer.status), status);

        gate.open();
        first.verify(&blob).unwrap();
        call.get().assert_is(&blob);
        assert_eq!((registry.most_transfers(), registry.refused_transfers()), (2, 1));
    }
}

#[test]
fn several_ranges_come_as_parts() {
    let (registry, blob) = (Registry::with().multipart().start(), Blob::generate(KIB));
    registry.push_blob("app", &blob);

    let parts = registry.client("app").blob(&blob).range("1-9, -4").get().parts();

    let part = |range: &str, bytes| (format!("bytes {range}/1024"), blob.slice(bytes));
    assert_eq!(parts, [part("1-9", 1..10), part("1020-1023", 1020..1024)]);
}

#[test]
fn a_runtimes_pull_retries_resumes_and_keeps_its_connections() {
    for runtime in [Runtime::Containerd, Runtime::Crio] {
        let (registry, image) = (Registry::with().auth(Auth::Bearer).cdn().start(), Image::new(&[KIB, MIB]));
        registry.push("app", "v1", &image);
        let throttled = Reply::error(429, "TOOMANYREQUESTS").header("retry-after", 0);
        registry.times(4, When::manifests(), Fault::reply(throttled));
        registry.always(When::blobs(), Fault::CutAfter(100 * KIB));

        registry.client("app").pull_like(runtime, &image).only(&[1]).run("v1").unwrap();

        assert_eq!(registry.bytes_sent(), image.size() - KIB);
        let manifests = registry.requests(When::manifests());
        assert!(manifests.iter().all(|request| request.connection == manifests[0].connection));
    }
}

#[test]
fn a_trickling_response_outlasts_a_pulls_deadline() {
    let (registry, image) = (Registry::start(), Image::new(&[MIB]));
    registry.push("app", "v1", &image);
    registry.always(When::blob(&image.layers[0]), Fault::TrickleAt(KIB));
    let app = registry.client("app");
    app.blob(&image.layers[0]).open().verify_to(&image.layers[0], KIB + 2).unwrap();

    let left = app.pull_like(Runtime::Containerd, &image).leaving_after(Duration::from_millis(500)).run("v1");

    assert_eq!(left.unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(registry.bytes_sent_of(&image.layers[0]) < 4 * KIB);
}
