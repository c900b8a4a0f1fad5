------------------------------- MODULE Compact -------------------------------
(* Passes over the bucket, abandoned at any step, under one consumer that   *)
(* reads from the start. Each record is a fragment. A replica's disk keeps  *)
(* every record, as one that was away does.                                 *)
EXTENDS Guards, Integers, Sequences
CONSTANTS Keys, OffsetsMax

VARIABLES
    log,        \* Every record that was written.
    bucket,     \* The offsets that the manifest still has.
    uploaded,   \* The manifest's last offset.
    compacted,  \* The last offset of the last pass that ended.
    horizon,    \* Tombstones up to here have had their time.
    pass,       \* The pass under way, if `last` is not 0.
    position,   \* The last offset that the consumer has passed.
    table,      \* The offset that it holds for each key, or 0.
    since,      \* `compacted` as it was when the consumer began.
    restored    \* The disks are lost, with all that was not uploaded.
vars == <<log, bucket, uploaded, compacted, horizon, pass, position, table, since, restored>>

Idle == [first |-> 0, last |-> 0, horizon |-> 0, next |-> 0]
Empty == [key \in Keys |-> 0]

Init ==
    /\ log = <<>> /\ bucket = {} /\ uploaded = 0 /\ compacted = 0 /\ horizon = 0 /\ pass = Idle
    /\ position = 0 /\ table = Empty /\ since = 0 /\ restored = FALSE

Write ==
    /\ Len(log) < OffsetsMax /\ ~restored
    /\ \E key \in Keys, deletes \in BOOLEAN : log' = Append(log, [key |-> key, deletes |-> deletes])
    /\ UNCHANGED <<bucket, uploaded, compacted, horizon, pass, position, table, since, restored>>

Upload ==
    /\ uploaded < Len(log) /\ uploaded' = uploaded + 1 /\ bucket' = bucket \cup {uploaded'}
    /\ UNCHANGED <<log, compacted, horizon, pass, position, table, since, restored>>

(* A pass ends where its keys have filled their memory.                     *)
Begin ==
    /\ pass = Idle
    /\ \E last \in compacted..(IF Guard("NoteOnlyUploaded") THEN uploaded ELSE Len(log)) :
        /\ last > 0
        /\ pass' = [first |-> compacted + 1, last |-> last, next |-> 1,
                    horizon |-> IF Guard("BuryFirst") THEN horizon ELSE last]
    /\ UNCHANGED <<log, bucket, uploaded, compacted, horizon, position, table, since, restored>>

Goes(offset) ==
    \/ \E later \in pass.first..pass.last : later > offset /\ log[later].key = log[offset].key
    \/ log[offset].deletes /\ offset <= pass.horizon

Rewrite ==
    /\ pass.next \in 1..pass.last
    /\ bucket' = IF Goes(pass.next) THEN bucket \ {pass.next} ELSE bucket
    /\ pass' = [pass EXCEPT !.next = @ + 1]
    /\ UNCHANGED <<log, uploaded, compacted, horizon, position, table, since, restored>>

Finish ==
    /\ pass # Idle /\ (Guard("FinishAfterRewriting") => pass.next > pass.last)
    /\ compacted' = pass.last /\ pass' = Idle
    /\ UNCHANGED <<log, bucket, uploaded, horizon, position, table, since, restored>>

Abandon ==
    /\ pass' = Idle
    /\ UNCHANGED <<log, bucket, uploaded, compacted, horizon, position, table, since, restored>>

(* A consumer takes less than the tombstones' time to read past them.       *)
Ripen ==
    /\ horizon' = IF position = 0 \/ position >= compacted THEN compacted ELSE since
    /\ horizon' >= horizon
    /\ UNCHANGED <<log, bucket, uploaded, compacted, pass, position, table, since, restored>>

Read ==
    LET offset == position + 1
        Take == table' = [table EXCEPT ![log[offset].key] = IF log[offset].deletes THEN 0 ELSE offset]
    IN  /\ offset <= Len(log) /\ ~restored /\ position' = offset
        /\ since' = IF position = 0 THEN compacted ELSE since
        /\ \/ offset <= uploaded /\ IF offset \in bucket THEN Take ELSE UNCHANGED table
           \/ (Guard("CompactedFromBucket") => offset > compacted) /\ Take
        /\ UNCHANGED <<log, bucket, uploaded, compacted, horizon, pass, restored>>

Restore ==
    /\ ~restored /\ restored' = TRUE /\ log' = SubSeq(log, 1, uploaded)
    /\ compacted' = 0 /\ horizon' = 0 /\ pass' = Idle /\ position' = 0 /\ table' = Empty /\ since' = 0
    /\ UNCHANGED <<bucket, uploaded>>

Next == Write \/ Upload \/ Begin \/ Rewrite \/ Finish \/ Abandon \/ Ripen \/ Read \/ Restore
Spec == Init /\ [][Next]_vars

IsLast(offset) == \A later \in offset + 1..Len(log) : log[later].key # log[offset].key
Live == {offset \in 1..Len(log) : IsLast(offset) /\ ~log[offset].deletes}

LastValueKept == \A offset \in Live : offset <= uploaded => offset \in bucket

NoneRevived == position = Len(log) => {table[key] : key \in Keys} \ {0} = Live

=============================================================================
