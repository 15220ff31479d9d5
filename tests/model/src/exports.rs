//! The C interface of NCCL's collectives.

/// Exports the seven collectives from a shared library. Each calls `$issue` with its
/// [`Call`](crate::Call), and with a closure that passes the same arguments on to another library's
/// function of that name.
#[macro_export]
macro_rules! export_collectives {
    ($issue:path) => {
        $crate::export_collectives! { $issue;
            ncclAllReduce(send: usize, receive: usize, count: usize, dtype: i32, op: i32)
                => AllReduce(op), send, receive, count, dtype;
            ncclReduce(send: usize, receive: usize, count: usize, dtype: i32, op: i32, root: i32)
                => Reduce(op, root), send, receive, count, dtype;
            ncclReduceScatter(send: usize, receive: usize, count: usize, dtype: i32, op: i32)
                => ReduceScatter(op), send, receive, count, dtype;
            ncclAllGather(send: usize, receive: usize, count: usize, dtype: i32)
                => AllGather, send, receive, count, dtype;
            ncclBroadcast(send: usize, receive: usize, count: usize, dtype: i32, root: i32)
                => Broadcast(root), send, receive, count, dtype;
            ncclSend(send: usize, count: usize, dtype: i32, peer: i32)
                => Send(peer), send, 0, count, dtype;
            ncclRecv(receive: usize, count: usize, dtype: i32, peer: i32)
                => Receive(peer), 0, receive, count, dtype;
        }
    };
    ($issue:path; $(
        $name:ident($($argument:ident: $type:ty),*)
            => $kind:ident$(($($detail:ident),*))?, $send:expr, $receive:expr, $count:expr, $dtype:expr;
    )*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type,)* comm: usize, stream: usize) -> i32 {
            let call = $crate::Call {
                name: stringify!($name),
                kind: $crate::Kind::$kind$(($($detail),*))?,
                send: $send,
                receive: $receive,
                count: $count,
                dtype: $dtype,
                comm,
                stream,
            };
            $issue(call, |function: extern "C" fn($($type,)* usize, usize) -> i32| {
                function($($argument,)* comm, stream)
            })
        }
    )*};
}
