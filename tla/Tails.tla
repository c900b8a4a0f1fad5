-------------------------------- MODULE Tails --------------------------------
(* Shared objects, which hold the newest records of two partitions until     *)
(* published roots cover them, under elections, a reader and restores.       *)
(*                                                                           *)
(* A cluster is one writer, and is known by its generation. One that has     *)
(* been replaced may still put, publish and delete. A record is committed    *)
(* just before it is first uploaded. Restore.tla has the fragments.          *)
EXTENDS Guards, Integers

(* Each behaviour takes one set of bounds, since their product is too large. *)
(* `ends` has each partition's number of offsets. Only the first `writers`   *)
(* generations take new records.                                             *)
Bounds == {[ends |-> <<2>>, objects |-> 2, generations |-> 1, writers |-> 1, reads |-> 1],
           [ends |-> <<2>>, objects |-> 2, generations |-> 2, writers |-> 2, reads |-> 0],
           [ends |-> <<1>>, objects |-> 1, generations |-> 2, writers |-> 2, reads |-> 1],
           [ends |-> <<1>>, objects |-> 2, generations |-> 3, writers |-> 2, reads |-> 0],
           [ends |-> <<1, 1>>, objects |-> 1, generations |-> 3, writers |-> 1, reads |-> 0]}

NoCursor == -1
Reader == 0

VARIABLES
    owner,      \* The highest generation that is claimed.
    clusters,   \* The state of each that runs.
    roots,      \* The highest published root of each partition.
    store,      \* The shared objects in the bucket.
    counted,    \* The records that a writer has counted as in the bucket.
    reads,      \* The reads under way: the reader's, and each restore's by its generation.
    missed,     \* The reader has ended without a record that was counted before it began.
    max, objectsLeft, readsLeft
bounds == <<max, objectsLeft, readsLeft>>
vars == <<owner, clusters, roots, store, counted, reads, missed, bounds>>

Partitions == DOMAIN max.ends
Running == DOMAIN clusters
With(map, key, value) == [k \in DOMAIN map \cup {key} |-> IF k = key THEN value ELSE map[k]]
Except(map, key) == [k \in DOMAIN map \ {key} |-> map[k]]

Records(c, p, base, next) == [partition : {p}, offset : base .. next - 1, generation : {c}]
Section(object, p) == {record \in object.records : record.partition = p}
HasOffset(records, offset) == \E record \in records : record.offset = offset
End(records) == CHOOSE end \in 0 .. 2 :
    (end = 0 \/ HasOffset(records, end - 1)) /\ \A record \in records : record.offset < end

Cluster(committed, cursor) == [committed |-> committed, cursor |-> [p \in Partitions |-> cursor]]

Init ==
    /\ max \in Bounds /\ objectsLeft = max.objects /\ readsLeft = max.reads
    /\ owner = 1 /\ clusters = [c \in {1} |-> Cluster([p \in Partitions |-> {}], 0)]
    /\ roots = [p \in Partitions |-> [generation |-> 1, records |-> {}]]
    /\ store = {} /\ counted = {} /\ reads = <<>> /\ missed = FALSE

TakesRecords(c) == c = owner /\ c <= max.writers
CommittedEnd(c, p) == End(clusters[c].committed[p])

(* A root that is outranked changes nothing, so it counts as published.      *)
HasPublished(c, p) == roots[p].generation >= c
PublishedEnd(c, p) == IF roots[p].generation > c THEN CommittedEnd(c, p) ELSE End(roots[p].records)

(* A leader starts its cursor, after an election or a restore.               *)
TakeOver(c, p) ==
    /\ TakesRecords(c) /\ objectsLeft > 0
    /\ Guard("PublishOwnGenerationFirst") => HasPublished(c, p)
    /\ Guard("PublishCursorStartFirst") /\ HasPublished(c, p) =>
        PublishedEnd(c, p) = CommittedEnd(c, p)
    /\ \E start \in CommittedEnd(c, p) .. max.ends[p] :
        /\ Guard("NewLeaderStartsAtRootEnd") => start = CommittedEnd(c, p)
        /\ clusters' = [clusters EXCEPT ![c].cursor[p] = start]
    /\ UNCHANGED <<owner, roots, store, counted, reads, missed, bounds>>

(* The check follows the PUT at once, so that the most is counted.           *)
Put(c) ==
    \E next \in [Partitions -> NoCursor .. 2] :
        LET cursor == clusters[c].cursor
            records == UNION {Records(c, p, cursor[p], next[p]) : p \in Partitions}
        IN  /\ objectsLeft > 0 /\ objectsLeft' = objectsLeft - 1
            /\ next # cursor
            /\ \A p \in Partitions :
                next[p] \in IF cursor[p] = NoCursor THEN {NoCursor} ELSE cursor[p] .. max.ends[p]
            /\ store' = store \cup {[generation |-> c, records |-> records]}
            /\ clusters' = [clusters EXCEPT ![c].cursor = next]
            /\ counted' = IF Guard("CheckOwnerAfterPut") => c = owner
                          THEN counted \cup records ELSE counted
            /\ UNCHANGED <<owner, roots, reads, missed, max, readsLeft>>

Commit(c, p) ==
    LET end == CommittedEnd(c, p) IN
    /\ TakesRecords(c) /\ end < max.ends[p]
    /\ clusters' = [clusters EXCEPT ![c].committed[p] = @ \cup Records(c, p, end, end + 1)]
    /\ UNCHANGED <<owner, roots, store, counted, reads, missed, bounds>>

Publish(c, p) ==
    /\ roots[p].generation <= c
    /\ roots' = [roots EXCEPT ![p] = [generation |-> c, records |-> clusters[c].committed[p]]]
    /\ UNCHANGED <<owner, clusters, store, counted, reads, missed, bounds>>

IsCovered(c, object, p) ==
    IF object.generation < c THEN Guard("KeepOldGenerationUntilPublished") => HasPublished(c, p)
    ELSE IF Guard("CoverWithPublishedRoot")
    THEN HasPublished(c, p) /\ PublishedEnd(c, p) >= End(Section(object, p))
    ELSE CommittedEnd(c, p) >= End(Section(object, p))

(* A deletion may land long after the check of the owner. All that the check *)
(* ensures then is that the object is not of a later generation.             *)
Collect(c) ==
    \E object \in store :
        LET covered == {IsCovered(c, object, record.partition) : record \in object.records} IN
        /\ Guard("CheckOwnerBeforeCollecting") => object.generation <= c
        /\ Guard("CollectOldGenerations") \/ object.generation = c
        /\ IF Guard("CoverEverySection") THEN covered = {TRUE} ELSE TRUE \in covered
        /\ store' = store \ {object}
        /\ UNCHANGED <<owner, clusters, roots, counted, reads, missed, bounds>>

Chain(root, objects, p) ==
    LET end == End(root.records)
        Fits(object) ==
            /\ Guard("ChainRootGenerationOnly") => object.generation = root.generation
            /\ Guard("ChainOverlappingSections") \/ ~HasOffset(Section(object, p), end - 1)
        found == UNION {Section(object, p) : object \in {it \in objects : Fits(it)}}
    IN  root.records \cup {record \in found :
            record.offset >= end /\ \A offset \in end .. record.offset : HasOffset(found, offset)}

(* Each of `records` is in `logs`, and nothing else is at its offset.        *)
Shows(logs, records) ==
    \A record \in records : {it \in logs[record.partition] : it.offset = record.offset} = {record}

(* `listing` and `roots` are empty until they have been read.                *)
Begin(r, expected) ==
    /\ reads' = With(reads, r, [listing |-> {}, roots |-> {}, expected |-> expected])
    /\ UNCHANGED <<clusters, roots, store, counted, missed, max, objectsLeft>>

BeginRead ==
    /\ readsLeft > 0 /\ readsLeft' = readsLeft - 1
    /\ counted # {} /\ Begin(Reader, counted) /\ UNCHANGED owner

Claim ==
    /\ owner < max.generations /\ owner' = owner + 1
    /\ Begin(owner + 1, {}) /\ UNCHANGED readsLeft

List(r) ==
    /\ reads[r].listing = {} /\ reads' = [reads EXCEPT ![r].listing = {store}]
    /\ UNCHANGED <<owner, clusters, roots, store, counted, missed, bounds>>

ReadRoots(r) ==
    /\ Guard("ListTailsBeforeRoot") => reads[r].listing # {}
    /\ reads[r].roots = {} /\ reads' = [reads EXCEPT ![r].roots = {roots}]
    /\ UNCHANGED <<owner, clusters, roots, store, counted, missed, bounds>>

(* A restore makes what it has read the committed roots of its cluster.      *)
ReadObjects(r) ==
    \E listed \in reads[r].listing, read \in reads[r].roots :
        LET logs == [p \in Partitions |-> Chain(read[p], listed \cap store, p)] IN
        /\ IF Guard("RereadRootIfObjectVanished") /\ ~(listed \subseteq store)
           THEN /\ reads' = [reads EXCEPT ![r].listing = {listed \cap store}, ![r].roots = {}]
                /\ UNCHANGED <<clusters, missed>>
           ELSE /\ reads' = Except(reads, r)
                /\ missed' = (missed \/ ~Shows(logs, reads[r].expected))
                /\ clusters' = IF r = Reader THEN clusters
                               ELSE With(clusters, r, Cluster(logs, NoCursor))
        /\ UNCHANGED <<owner, roots, store, counted, bounds>>

Progress ==
    \/ \E r \in DOMAIN reads : List(r) \/ ReadRoots(r) \/ ReadObjects(r)
    \/ \E c \in Running : Collect(c) \/ \E p \in Partitions : Commit(c, p) \/ Publish(c, p)

Next ==
    \/ Progress \/ BeginRead \/ Claim
    \/ \E c \in Running : Put(c) \/ \E p \in Partitions : TakeOver(c, p)
Spec == Init /\ [][Next]_vars /\ WF_vars(Progress)

CountedReadable == Shows([p \in Partitions |-> Chain(roots[p], store, p)], counted)

ReaderMissesNothing == ~missed

SharedObjectsGo == <>[](store = {})
=============================================================================
