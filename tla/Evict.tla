-------------------------------- MODULE Evict --------------------------------
(* Replicas remove local data, while they lag, while leaders change, and     *)
(* while one of them may be set up with another store than the rest.         *)
EXTENDS Guards, Integers
CONSTANT OffsetsMax

Nodes == {1, 2}
Stores == {1, 2}
Founder == 1

VARIABLES
    storeOf,    \* Each node's setting.
    claimed,    \* The stores that have the cluster's owner object.
    offsets,    \* Those that each store has.
    committed,  \* The log start, and the end of the root.
    proposed,   \* The end that the edit in doubt would give the root.
    applied,    \* What each node has applied of `committed`.
    localStart  \* Each node has the records from here on.
owners == <<storeOf, claimed>>
vars == <<owners, offsets, committed, proposed, applied, localStart>>

Max(a, b) == IF a > b THEN a ELSE b

Init ==
    /\ storeOf \in {[n \in Nodes |-> 1], [n \in Nodes |-> n]}
    /\ claimed = {}
    /\ offsets = [s \in Stores |-> {}]
    /\ committed = [start |-> 0, end |-> 0] /\ proposed = 0
    /\ applied = [n \in Nodes |-> committed]
    /\ localStart = [n \in Nodes |-> 0]

(* The owner object is the same whoever writes it.                           *)
Claim(n) ==
    /\ Guard("OneNodeClaims") => n = Founder
    /\ claimed' = claimed \cup {storeOf[n]}
    /\ UNCHANGED <<storeOf, offsets, committed, proposed, applied, localStart>>

SeesOwner(n) == storeOf[n] \in claimed

(* Any node that has applied all may be the leader. Its edit replaces the    *)
(* one in doubt, as after an election.                                       *)
Upload(n) ==
    /\ applied[n] = committed /\ committed.start <= committed.end
    /\ localStart[n] <= committed.end /\ committed.end < OffsetsMax
    /\ Guard("UploadAfterOwner") => SeesOwner(n)
    /\ offsets' = [offsets EXCEPT ![storeOf[n]] = @ \cup {committed.end}]
    /\ proposed' = committed.end + 1
    /\ UNCHANGED <<owners, committed, applied, localStart>>

Trim ==
    /\ committed.start > committed.end /\ proposed' = committed.start
    /\ UNCHANGED <<owners, offsets, committed, applied, localStart>>

Commit ==
    /\ committed' = [committed EXCEPT !.end = proposed]
    /\ UNCHANGED <<owners, offsets, proposed, applied, localStart>>

Elect ==
    /\ proposed' = committed.end
    /\ UNCHANGED <<owners, offsets, committed, applied, localStart>>

Expire ==
    /\ committed.start < OffsetsMax /\ committed' = [committed EXCEPT !.start = @ + 1]
    /\ UNCHANGED <<owners, offsets, proposed, applied, localStart>>

Apply(n) ==
    /\ applied' = [applied EXCEPT ![n] = committed]
    /\ UNCHANGED <<owners, offsets, committed, proposed, localStart>>

Evict(n) ==
    LET end == IF Guard("EvictOnlyApplied") THEN applied[n].end ELSE proposed
        uploaded == IF Guard("EvictAfterOwner") => SeesOwner(n) THEN end ELSE 0
    IN  /\ localStart[n] < Max(applied[n].start, uploaded)
        /\ localStart' = [localStart EXCEPT ![n] = @ + 1]
        /\ UNCHANGED <<owners, offsets, committed, proposed, applied>>

Next ==
    \/ Trim \/ Commit \/ Elect \/ Expire
    \/ \E n \in Nodes : Claim(n) \/ Upload(n) \/ Apply(n) \/ Evict(n)
Spec == Init /\ [][Next]_vars

(* On every node, since any may come to lead.                                *)
CommittedReadable ==
    \A n \in Nodes, offset \in committed.start .. OffsetsMax - 1 :
        \/ offset >= localStart[n]
        \/ offset < applied[n].end /\ offset \in offsets[storeOf[n]]
=============================================================================
