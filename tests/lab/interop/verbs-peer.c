/* The guest's half of verbs_peer.rs. Usage: verbs-peer rc|uc, with a socket as its input and output.
 *
 * It connects as ibv_rc_pingpong's client does, offers a region, and then answers each message:
 *
 *   a Send or Write with immediate data   the same back, with the immediate data plus one
 *   a Send that names a region            notes it as the target, and answers with an empty Send
 *   the same with one more byte           likewise, after some atomics on the target
 *   an empty Send                         exits
 */
#include <endian.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { PORT = 1, GID_INDEX = 1, FIRST_PSN = 0xFFFFFA, RECEIVES = 64, ADDRESS_BYTES = 52 };

/* Big-endian. */
struct segment {
	uint64_t addr;
	uint32_t key, len;
};

static union {
	struct segment segment;
	uint64_t number;
	char bytes[8192];
} buffer;
static struct segment target;
static struct ibv_qp *qp;
static struct ibv_mr *mr;

static void create(enum ibv_qp_type type)
{
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	struct ibv_pd *pd;

	CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
	CHECK((pd = ibv_alloc_pd(context)) && (mr = ibv_reg_mr(pd, &buffer, sizeof buffer, access)));
	struct ibv_qp_init_attr init = {
		.send_cq = ibv_create_cq(context, 1, NULL, NULL, 0),
		.recv_cq = ibv_create_cq(context, RECEIVES, NULL, NULL, 0),
		.cap = { .max_send_wr = 1, .max_recv_wr = RECEIVES, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = type,
		.sq_sig_all = 1,
	};
	CHECK(qp = ibv_create_qp(pd, &init));
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = access };
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));

	struct ibv_sge sge = { (uintptr_t)&buffer, sizeof buffer, mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
	for (int i = 0; i < RECEIVES; i++)
		CHECK(!ibv_post_recv(qp, &wr, &bad));
}

static void connect_to_host(void)
{
	struct ibv_qp_attr attr = {
		.path_mtu = IBV_MTU_1024, .sq_psn = FIRST_PSN, .max_rd_atomic = 1, .max_dest_rd_atomic = 1,
		.timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = { .is_global = 1, .port_num = PORT, .grh = { .hop_limit = 1, .sgid_index = GID_INDEX } },
	};
	int rtr = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	int rts = IBV_QP_STATE | IBV_QP_SQ_PSN;
	char address[ADDRESS_BYTES];
	unsigned long prefix, interface;
	union ibv_gid gid;

	CHECK(!ibv_query_gid(qp->context, PORT, GID_INDEX, &gid));
	snprintf(address, sizeof address, "0000:%06x:%06x:%016lx%016lx", qp->qp_num & 0xFFFFFF, FIRST_PSN,
		 be64toh(gid.global.subnet_prefix), be64toh(gid.global.interface_id));
	CHECK(write(1, address, sizeof address) == sizeof address);
	CHECK(fread(address, sizeof address, 1, stdin) == 1);
	CHECK(sscanf(address, "0000:%x:%x:%16lx%16lx", &attr.dest_qp_num, &attr.rq_psn, &prefix, &interface) == 4);
	attr.ah_attr.grh.dgid.global.subnet_prefix = htobe64(prefix);
	attr.ah_attr.grh.dgid.global.interface_id = htobe64(interface);
	if (qp->qp_type == IBV_QPT_RC) {
		rtr |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
		rts |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	}
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr, rtr));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr, rts));
	CHECK(write(1, "done", 5) == 5);
}

static struct ibv_wc completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		usleep(1000);
	CHECK(count == 1 && wc.status == IBV_WC_SUCCESS);
	return wc;
}

/* Carries out a request on the first len bytes of the buffer. */
static void run(struct ibv_send_wr wr, uint32_t len)
{
	struct ibv_sge sge = { (uintptr_t)&buffer, len, mr->lkey };
	struct ibv_send_wr *bad;

	wr.sg_list = &sge;
	wr.num_sge = len > 0;
	CHECK(!ibv_post_send(qp, &wr, &bad));
	completion(qp->send_cq);
}

static uint64_t atomic(enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap)
{
	run((struct ibv_send_wr){
		.opcode = opcode,
		.wr.atomic = { be64toh(target.addr), compare_add, swap, be32toh(target.key) },
	}, sizeof buffer.number);
	return buffer.number;
}

int main(int argc, char **argv)
{
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND };

	CHECK(argc == 2);
	create(strcmp(argv[1], "uc") ? IBV_QPT_RC : IBV_QPT_UC);
	connect_to_host();
	buffer.segment = (struct segment){ htobe64((uintptr_t)&buffer), htobe32(mr->rkey), htobe32(sizeof buffer) };
	run(send, sizeof buffer.segment);
	for (;;) {
		struct ibv_wc wc = completion(qp->recv_cq);

		if (wc.wc_flags & IBV_WC_WITH_IMM) {
			run((struct ibv_send_wr){
				.opcode = wc.opcode == IBV_WC_RECV ? IBV_WR_SEND_WITH_IMM : IBV_WR_RDMA_WRITE_WITH_IMM,
				.imm_data = htobe32(be32toh(wc.imm_data) + 1),
				.wr.rdma = { be64toh(target.addr), be32toh(target.key) },
			}, wc.byte_len);
			continue;
		}
		if (wc.byte_len == 0)
			return 0;
		target = buffer.segment;
		if (wc.byte_len > sizeof target) {
			CHECK(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 5, 0) == 37);
			CHECK(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 37, 1) == 42);
			CHECK(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 42, 1234) == 42);
		}
		run(send, 0);
	}
}
