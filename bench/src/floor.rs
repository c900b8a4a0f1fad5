//! What the machine can do: a bare program that only moves the bytes, on one thread.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use bytesize::ByteSize;

use crate::machine::{self, gib};
use crate::topic::Durability;
use crate::trial::PARTITIONS;

/// As `esker bench` has them: a batch of 256 records, those in flight, and those in a fetch.
const BATCH_BYTES: usize = 264_701;
const WINDOW_BATCHES: usize = 16;
const FETCH_BATCHES: usize = 3;

/// In CPU seconds for each GiB.
pub struct Floor {
    pub produce: f64,
    pub consume: f64,
}

/// Receives `size` into a file for each partition, and sends it back.
pub fn measure(size: ByteSize, durability: Durability) -> Floor {
    let batch: Vec<u8> = (0..BATCH_BYTES).map(|index| (index % 251) as u8).collect();
    let files: Vec<_> = (0..PARTITIONS).map(|_| tempfile::tempfile().unwrap()).collect();
    let batches = (size.0 as usize / BATCH_BYTES).next_multiple_of(files.len() * FETCH_BATCHES);
    machine::level(size);
    let produce = serve(
        |socket| receive(socket, &files, batches, durability),
        |mut socket| (0..batches).try_for_each(|_| socket.write_all(&batch)),
    );
    let fetch = |mut socket: TcpStream| {
        let mut fetched = vec![0; FETCH_BATCHES * BATCH_BYTES];
        (0..batches / FETCH_BATCHES).try_for_each(|_| {
            socket.write_all(&[0])?;
            socket.read_exact(&mut fetched)?;
            assert!(fetched.chunks(BATCH_BYTES).all(|it| it == batch), "the floor lost bytes");
            Ok(())
        })
    };
    let consume = serve(|socket| files.iter().try_for_each(|file| send(&socket, file)), fetch);
    let size_gib = gib((batches * BATCH_BYTES) as u64);
    Floor { produce: produce / size_gib, consume: consume / size_gib }
}

/// It syncs as seldom as a producer's window allows.
fn receive(
    mut socket: TcpStream,
    files: &[File],
    batches: usize,
    durability: Durability,
) -> io::Result<()> {
    let mut batch = vec![0; BATCH_BYTES];
    for (count, mut file) in (1..=batches).zip(files.iter().cycle()) {
        socket.read_exact(&mut batch)?;
        file.write_all(&batch)?;
        if durability == Durability::Synced && count % WINDOW_BATCHES == 0 {
            files.iter().try_for_each(File::sync_data)?;
        }
    }
    Ok(())
}

fn send(mut socket: &TcpStream, file: &File) -> io::Result<()> {
    let (mut position, size_bytes) = (0, file.metadata()?.len());
    while position < size_bytes {
        socket.read_exact(&mut [0])?;
        let end = position + (FETCH_BATCHES * BATCH_BYTES) as u64;
        while position < end {
            let count = (end - position) as usize;
            rustix::fs::sendfile(socket, file, Some(&mut position), count)?;
        }
    }
    Ok(())
}

/// Runs both ends of a loopback connection, and gives the CPU seconds of the `server`.
fn serve(
    server: impl FnOnce(TcpStream) -> io::Result<()>,
    client: impl FnOnce(TcpStream) -> io::Result<()> + Send,
) -> f64 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (far, _) = listener.accept().unwrap();
    [&near, &far].into_iter().for_each(|socket| socket.set_nodelay(true).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| client(near).expect("the floor's client runs"));
        let before = machine::thread_cpu_seconds();
        server(far).expect("the floor runs");
        machine::thread_cpu_seconds() - before
    })
}
