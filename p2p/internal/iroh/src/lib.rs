//! The C interface of iroh.h: streams between endpoints that know each other's key.
//! Every call blocks its thread, and all share one runtime.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use iroh::endpoint::{Connection, RecvStream, SendStream, presets};
use iroh::{Endpoint, EndpointAddr, PublicKey, RelayMode, RelayUrl};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Mutex as AsyncMutex, mpsc};

const ALPN: &[u8] = b"aenv/chunks/1";
const ERROR_BYTES: usize = 256;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

enum Object {
    Endpoint {
        endpoint: Endpoint,
        relay: Option<RelayUrl>,
        accepted: AsyncMutex<mpsc::Receiver<Connection>>,
    },
    Connection(Connection),
    Stream(AsyncMutex<SendStream>, AsyncMutex<RecvStream>),
}

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, |n| n.get().min(8));
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(threads).enable_all();
    builder.build().expect("threads for iroh")
});

/// A handle is a number that is never used again, so a stale one is only an error.
static OBJECTS: LazyLock<Mutex<HashMap<i64, Arc<Object>>>> = LazyLock::new(Mutex::default);

fn keep(object: Object) -> i64 {
    static NEXT: AtomicI64 = AtomicI64::new(1);
    let handle = NEXT.fetch_add(1, Ordering::Relaxed);
    OBJECTS.lock().unwrap().insert(handle, Arc::new(object));
    handle
}

fn find(handle: i64) -> Result<Arc<Object>> {
    let found = OBJECTS.lock().unwrap().get(&handle).cloned();
    Ok(found.ok_or("closed")?)
}

fn keep_stream((send, receive): (SendStream, RecvStream)) -> i64 {
    keep(Object::Stream(send.into(), receive.into()))
}

/// Runs work for at most millis, or without a limit if that is zero.
fn call(millis: u64, error: &mut [u8; ERROR_BYTES], work: impl Future<Output = Result<i64>>) -> i64 {
    let result = RUNTIME.block_on(async {
        match millis {
            0 => work.await,
            _ => tokio::time::timeout(Duration::from_millis(millis), work).await?,
        }
    });
    result.unwrap_or_else(|cause| {
        let text = format!("{cause:#}");
        let length = text.len().min(ERROR_BYTES - 1);
        error[..length].copy_from_slice(&text.as_bytes()[..length]);
        error[length] = 0;
        -1
    })
}

/// Shakes hands with many callers at once, so that a silent one delays no other.
async fn greet(endpoint: Endpoint, accepted: mpsc::Sender<Connection>) {
    while let Some(incoming) = endpoint.accept().await {
        let accepted = accepted.clone();
        tokio::spawn(async move {
            if let Ok(connection) = incoming.await {
                let _ = accepted.send(connection).await;
            }
        });
    }
}

/// # Safety
/// The strings end in a zero byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn iroh_bind(
    address: *const c_char,
    relay: *const c_char,
    key: &mut [u8; 32],
    port: &mut u16,
    error: &mut [u8; ERROR_BYTES],
) -> i64 {
    let (address, relay) = unsafe { (CStr::from_ptr(address), CStr::from_ptr(relay)) };
    call(0, error, async {
        let relay: Option<RelayUrl> = match relay.to_str()? {
            "" => None,
            url => Some(url.parse()?),
        };
        // This preset has no relay, no address look-up and no port mapping.
        let endpoint = Endpoint::builder(presets::Minimal)
            .relay_mode(
                relay
                    .clone()
                    .map_or(RelayMode::Disabled, |url| RelayMode::custom([url])),
            )
            .clear_ip_transports()
            .bind_addr(address.to_str()?.parse::<SocketAddr>()?)?
            .alpns(vec![ALPN.to_vec()])
            .bind()
            .await?;
        *key = *endpoint.id().as_bytes();
        *port = endpoint.bound_sockets().first().ok_or("no socket")?.port();
        let (sender, accepted) = mpsc::channel(64);
        tokio::spawn(greet(endpoint.clone(), sender));
        let accepted = accepted.into();
        Ok(keep(Object::Endpoint {
            endpoint,
            relay,
            accepted,
        }))
    })
}

/// # Safety
/// The address ends in a zero byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn iroh_dial(
    handle: i64,
    key: &[u8; 32],
    address: *const c_char,
    millis: u64,
    error: &mut [u8; ERROR_BYTES],
) -> i64 {
    let address = unsafe { CStr::from_ptr(address) };
    call(millis, error, async {
        let Object::Endpoint { endpoint, relay, .. } = &*find(handle)? else {
            return Err("not an endpoint".into());
        };
        let mut peer = EndpointAddr::new(PublicKey::from_bytes(key)?).with_ip_addr(address.to_str()?.parse()?);
        if let Some(url) = relay {
            peer = peer.with_relay_url(url.clone());
        }
        Ok(keep(Object::Connection(endpoint.connect(peer, ALPN).await?)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn iroh_accept(handle: i64, key: &mut [u8; 32], error: &mut [u8; ERROR_BYTES]) -> i64 {
    call(0, error, async {
        let Object::Endpoint { accepted, .. } = &*find(handle)? else {
            return Err("not an endpoint".into());
        };
        let connection = accepted.lock().await.recv().await.ok_or("closed")?;
        *key = *connection.remote_id().as_bytes();
        Ok(keep(Object::Connection(connection)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn iroh_open_stream(handle: i64, millis: u64, error: &mut [u8; ERROR_BYTES]) -> i64 {
    call(millis, error, async {
        let Object::Connection(connection) = &*find(handle)? else {
            return Err("not a connection".into());
        };
        Ok(keep_stream(connection.open_bi().await?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn iroh_accept_stream(handle: i64, millis: u64, error: &mut [u8; ERROR_BYTES]) -> i64 {
    call(millis, error, async {
        let Object::Connection(connection) = &*find(handle)? else {
            return Err("not a connection".into());
        };
        Ok(keep_stream(connection.accept_bi().await?))
    })
}

/// # Safety
/// The buffer has that length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn iroh_read(
    handle: i64,
    buffer: *mut u8,
    length: usize,
    millis: u64,
    error: &mut [u8; ERROR_BYTES],
) -> i64 {
    let buffer = unsafe { std::slice::from_raw_parts_mut(buffer, length) };
    call(millis, error, async {
        let Object::Stream(_, receive) = &*find(handle)? else {
            return Err("not a stream".into());
        };
        Ok(receive.lock().await.read(buffer).await?.unwrap_or(0) as i64)
    })
}

/// # Safety
/// The data has that length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn iroh_write(
    handle: i64,
    data: *const u8,
    length: usize,
    millis: u64,
    error: &mut [u8; ERROR_BYTES],
) -> i64 {
    let data = unsafe { std::slice::from_raw_parts(data, length) };
    call(millis, error, async {
        let Object::Stream(send, _) = &*find(handle)? else {
            return Err("not a stream".into());
        };
        send.lock().await.write_all(data).await?;
        Ok(length as i64)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn iroh_free(handle: i64) {
    let _inside = RUNTIME.enter();
    let object = OBJECTS.lock().unwrap().remove(&handle);
    match object.as_deref() {
        Some(Object::Endpoint { endpoint, .. }) => RUNTIME.block_on(endpoint.close()),
        Some(Object::Connection(connection)) => connection.close(0u8.into(), b""),
        _ => {}
    }
}
