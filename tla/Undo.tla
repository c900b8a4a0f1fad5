-------------------------------- MODULE Undo --------------------------------
(* Trims and compaction in one partition, taken back, purged or left to      *)
(* become final. Each record is a fragment, and each trim removes one.       *)
(*                                                                           *)
(* The root follows the partition's state one edit at a time. An edit or an  *)
(* update may commit long after it was decided. Upload.tla has elections.    *)
EXTENDS Guards, Integers
CONSTANTS OffsetsMax, TrimsMax, RecoveriesMax

VARIABLES
    logStart,
    removals,   \* The replicated record of what can be brought back.
    update,     \* The next `removals`, if one is proposed.
    root,       \* The committed root. `entries` includes the trimmed ones.
    edit,       \* The next root, if one is proposed.
    published,  \* What the highest published root names.
    store,      \* The fragments in the bucket.
    diskStart,  \* The first offset on the disk.
    promised,   \* The removals whose undo period has not ended.
    trimsLeft, recoveriesLeft
bounds == <<trimsLeft, recoveriesLeft>>
vars == <<logStart, removals, update, root, edit, published, store, diskStart, promised, bounds>>

Min(set) == CHOOSE least \in set : \A other \in set : least <= other
Max(set) == CHOOSE most \in set : \A other \in set : most >= other

Original(offset) == [offset |-> offset, compacted |-> FALSE]
Compacted(offset) == [offset |-> offset, compacted |-> TRUE]
From(offset, fragments) == {fragment \in fragments : fragment.offset >= offset}
WithoutOriginal == {entry \in root.entries : From(entry.offset, root.originals) = {}}
Names == root.entries \cup root.originals

RecoverableStart == IF removals.trims = {} THEN logStart ELSE Min(removals.trims)

(* An update that was decided before this step will be ignored.              *)
RaiseSerial == update' = IF Guard("UpdateCurrentSerial") THEN {} ELSE update

Init ==
    /\ logStart = 0 /\ diskStart = 0 /\ update = {} /\ edit = {} /\ published = {} /\ store = {}
    /\ removals = [trims |-> {}, originals |-> TRUE] /\ promised = removals
    /\ root = [keptFrom |-> 0, start |-> 0, end |-> 0, entries |-> {}, originals |-> {}]
    /\ trimsLeft = TrimsMax /\ recoveriesLeft = RecoveriesMax

(* By retention or by truncation, whether or not the record is uploaded.     *)
Trim ==
    /\ logStart < OffsetsMax /\ logStart' = logStart + 1
    /\ trimsLeft > 0 /\ trimsLeft' = trimsLeft - 1
    /\ removals' = [removals EXCEPT !.trims = @ \cup {logStart}] /\ RaiseSerial
    /\ promised' = [promised EXCEPT !.trims = @ \cup {logStart}]
    /\ UNCHANGED <<root, edit, published, store, recoveriesLeft>>

(* Time passes: the period of the oldest trim ends, or that of compaction.   *)
Expire ==
    /\ \/ promised.trims # {} /\ promised' = [promised EXCEPT !.trims = @ \ {Min(@)}]
       \/ promised' = [promised EXCEPT !.originals = FALSE]
    /\ UNCHANGED <<logStart, removals, update, root, edit, published, store, bounds>>

Purge ==
    /\ removals.trims # {} \/ removals.originals
    /\ removals' = [trims |-> {}, originals |-> FALSE] /\ RaiseSerial
    /\ promised' = removals'
    /\ UNCHANGED <<logStart, root, edit, published, store, bounds>>

ProposeUpdate ==
    LET next == [removals EXCEPT !.trims = @ \cap promised.trims,
                                 !.originals = @ /\ promised.originals]
    IN  /\ update = {} /\ next # removals /\ update' = {next}
        /\ UNCHANGED <<logStart, removals, root, edit, published, store, promised, bounds>>

ApplyUpdate ==
    /\ removals' \in update /\ update' = {}
    /\ UNCHANGED <<logStart, root, edit, published, store, promised, bounds>>

Propose(next, recovers, fragments) ==
    /\ edit = {} /\ edit' = {[root |-> next, recovers |-> recovers]}
    /\ store' = store \cup fragments
    /\ UNCHANGED <<logStart, removals, update, root, published, promised, trimsLeft>>
Change(next, fragments) == Propose(next, FALSE, fragments) /\ UNCHANGED recoveriesLeft

Upload ==
    LET new == {Original(root.end)} IN
    /\ root.end \in diskStart .. OffsetsMax - 1
    /\ Change([root EXCEPT !.end = @ + 1, !.entries = @ \cup new], new)

TrimRoot ==
    LET keptFrom == IF Guard("DropOnlyUnrecoverable") THEN RecoverableStart ELSE logStart
        start == Min({logStart, root.end})
    IN  IF keptFrom > root.keptFrom
        THEN Change([keptFrom |-> keptFrom, start |-> Max({root.start, keptFrom}),
                     end |-> Max({root.end, keptFrom}), entries |-> From(keptFrom, root.entries),
                     originals |-> From(keptFrom, root.originals)], {})
        ELSE start > root.start /\ Change([root EXCEPT !.start = start], {})

Rewrite ==
    \E old \in From(root.start, root.entries) :
        LET new == {Compacted(old.offset)}
            keeps == (removals.originals /\ Guard("KeepOriginals")) \/ root.originals # {}
            kept == IF keeps THEN WithoutOriginal \ From(old.offset + 1, root.entries) ELSE {}
        IN  /\ ~old.compacted
            /\ Change([root EXCEPT !.entries = (@ \ {old}) \cup new,
                                   !.originals = @ \cup kept], new)

DropOriginals ==
    /\ Guard("DropOriginals") /\ root.originals # {} /\ ~removals.originals
    /\ Change([root EXCEPT !.originals = {}], {})

Recover ==
    /\ recoveriesLeft > 0 /\ recoveriesLeft' = recoveriesLeft - 1
    /\ \E start \in Max({RecoverableStart, root.keptFrom}) .. root.start :
        \/ start < logStart /\ Propose([root EXCEPT !.start = start], TRUE, {})
        \/ /\ removals.originals /\ root.originals # {}
           /\ Propose([root EXCEPT !.start = start, !.originals = {},
                                   !.entries = root.originals \cup WithoutOriginal], TRUE, {})

ApplyRecovery(start) ==
    /\ logStart' = IF Guard("RecoverOnlyInPeriod") => start >= RecoverableStart
                   THEN Min({logStart, start}) ELSE logStart
    /\ removals' = [removals EXCEPT !.trims = @ \cap 0 .. logStart' - 1] /\ RaiseSerial
    /\ promised' = [promised EXCEPT !.trims = @ \cap 0 .. logStart' - 1]

ApplyEdit ==
    \E next \in edit :
        /\ root' = next.root /\ edit' = {}
        /\ IF next.recovers THEN ApplyRecovery(next.root.start)
           ELSE UNCHANGED <<logStart, removals, update, promised>>
        /\ UNCHANGED <<published, store, bounds>>

Spared ==
    From(IF Guard("SpareTrimmed") THEN 0 ELSE root.start, root.entries)
        \cup IF Guard("SpareOriginals") THEN root.originals ELSE {}

(* This takes in the deletions that follow a publication, and the sweep.     *)
Publish ==
    /\ edit = {} /\ published' = Names /\ store' = store \cap Spared
    /\ UNCHANGED <<logStart, removals, update, root, edit, promised, bounds>>

(* Every step evicts all that it may, which is the worst case.               *)
SafeEnd == Max({root.end, IF Guard("KeepTrimmedUntilUploaded") THEN RecoverableStart ELSE logStart})
Evict == diskStart' = Max({diskStart, SafeEnd'})

Progress ==
    \/ Expire \/ ProposeUpdate \/ ApplyUpdate
    \/ Upload \/ TrimRoot \/ DropOriginals \/ ApplyEdit \/ Publish
Next == (Progress \/ Trim \/ Purge \/ Rewrite \/ Recover) /\ Evict
Spec == Init /\ [][Next]_vars /\ WF_vars(Progress /\ Evict)

IsHeld(offset, fragments) ==
    IF offset >= root.end THEN offset >= diskStart
    ELSE \E fragment \in fragments \cap store : fragment.offset = offset

Readable == logStart .. OffsetsMax - 1

CommittedReadable == \A offset \in Readable : IsHeld(offset, From(root.start, root.entries))

RemovedRecoverable ==
    /\ \A offset \in promised.trims : offset >= RecoverableStart /\ IsHeld(offset, root.entries)
    /\ promised.originals =>
        \A offset \in promised.trims \cup Readable : IsHeld(offset, Names \cap {Original(offset)})

PublishedWhole == published \subseteq store

RemovedGo == <>[](store \subseteq From(logStart, root.entries) /\ diskStart >= logStart)
=============================================================================
